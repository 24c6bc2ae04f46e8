// The PACK neighbouring elements that a thread loads or stores at once, 16 bytes to an instruction.
#pragma once

#include "cuda/launch.h"

namespace ok::detail {

template <class T, int count>
struct alignas(count * sizeof(T) < 16 ? count * sizeof(T) : 16) Pack {
  T items[count];

  OK_METHOD F get(int lane) const { return widen(items[lane]); }

  OK_METHOD void set(const F (&values)[count]) {
#pragma unroll
    for (int lane = 0; lane < count; lane++) items[lane] = narrow<T>(values[lane]);
  }
};

// Halves stay two to a register, and are converted in pairs.
template <class T, int count>
struct alignas(count * 2) PairedPack {
  u32 pairs[count / 2];

  OK_METHOD F get(int lane) const {
    F low, high;
    widen_pair<T>(pairs[lane / 2], low, high);
    return lane % 2 ? high : low;
  }

  OK_METHOD void set(const F (&values)[count]) {
#pragma unroll
    for (int pair = 0; pair < count / 2; pair++) pairs[pair] = narrow_pair<T>(values[2 * pair], values[2 * pair + 1]);
  }
};

template <>
struct Pack<f16, 8> : PairedPack<f16, 8> {};
template <>
struct Pack<bf16, 8> : PairedPack<bf16, 8> {};

template <int place, int count>
struct Held {
  Pack<Element<place>, count> pack;
};

// A pack of each operand. Those that a pass does not read cost nothing.
template <int count, class = AllPlaces>
struct Packs;

template <int count, int... places>
struct Packs<count, Places<places...>> : Held<places, count>... {
  template <int place>
  OK_METHOD Pack<Element<place>, count>& of() {
    return Held<place, count>::pack;
  }
};

template <int... places>
__device__ constexpr int count_loaded(Places<places...>) {
  return (IS_LOADED<places> + ...);
}

template <int... places>
__device__ constexpr bool has_mode(Mode mode, Places<places...>) {
  return ((MODE<places> == mode) || ...);
}

// The narrowest operand that varies along the row: where its packs are aligned, all are.
template <int... places>
__device__ constexpr int narrowest(Places<places...>) {
  int found = -1, size = 16;
  ((MODE<places> == VECTOR && sizeof(Element<places>) < size ? found = places, size = sizeof(Element<places>) : 0), ...);
  return found;
}

constexpr int LOADED = count_loaded(AllPlaces{}), LEAD = narrowest(AllPlaces{});
constexpr bool ADDS = has_mode(ADD, AllPlaces{});

// Packs of each operand that a thread has in flight: as it fills the stash, and in a pass.
constexpr int FILL_WAYS = (PACK == 1 ? 8 : 4) / (ADDS ? 2 : 1);
constexpr int WAYS = PACK == 1 ? 4 * (LOADED < 2 && OK_PASSES == 1) + 4
                     : OK_PASSES > 1 && ADDS ? 1
                     : LOADED < 2 && OK_PASSES == 1 ? 4
                                                    : 2;

}  // namespace ok::detail
