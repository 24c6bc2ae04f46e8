// The PACK neighbouring elements that a thread loads or stores at once, 16 bytes to an instruction.
#pragma once

#include "cuda/launch.h"

namespace ok::detail {

template <class T, int count>
struct alignas(count * sizeof(T) < 16 ? count * sizeof(T) : 16) Pack {
  T items[count];

  OK_METHOD F get(int lane) const { return widen(items[lane]); }

  template <class Value>
  OK_METHOD void set(const Value (&values)[count]) {
    gather([&](int lane) { return narrow<T>(values[lane]); });
  }

  template <class Item>
  OK_METHOD void gather(Item item) {
#pragma unroll
    for (int lane = 0; lane < count; lane++) items[lane] = item(lane);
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

  template <class Item>
  OK_METHOD void gather(Item item) {
#pragma unroll
    for (int pair = 0; pair < count / 2; pair++) pairs[pair] = item(2 * pair).bits | u32(item(2 * pair + 1).bits) << 16;
  }
};

template <>
struct Pack<f16, 8> : PairedPack<f16, 8> {};
template <>
struct Pack<bf16, 8> : PairedPack<bf16, 8> {};

// Loads a pack that is aligned only as its elements are.
template <class T, int count>
OK_FN auto load_unaligned(Pack<T, count>& pack, const T* from) -> decltype(void(pack.items)) {
#pragma unroll
  for (int lane = 0; lane < count; lane++) pack.items[lane] = from[lane];
}

// Halves come a word at a time, and nothing outside the pack is read.
template <class T>
OK_FN void load_unaligned(PairedPack<T, 8>& pack, const T* from) {
  const bool is_odd = u64(from) & 2;
  const u32* words = (const u32*)(from + is_odd);
  const u32 all[] = {is_odd ? u32(from[0].bits) << 16 : 0, words[0], words[1], words[2], is_odd ? from[7].bits : words[3]};
#pragma unroll
  for (int pair = 0; pair < 4; pair++) {
    // Unlike `__funnelshift_rc` this is not volatile, so a pass that ignores the pack does not load it.
    asm("shf.r.clamp.b32 %0, %1, %2, %3;" : "=r"(pack.pairs[pair]) : "r"(all[pair]), "r"(all[pair + 1]), "r"(is_odd ? 16 : 32));
  }
}

template <int slot, int count>
struct PackOf {
  Pack<Element<slot>, count> pack;
};

// A pack of each operand. Those that a pass does not read cost nothing.
template <int count, class = AllSlots>
struct Packs;

template <int count, int... slots>
struct Packs<count, Places<slots...>> : PackOf<slots, count>... {
  template <int slot>
  OK_METHOD Pack<Element<slot>, count>& of() {
    return PackOf<slot, count>::pack;
  }
};

template <int... slots>
__device__ constexpr int count_loaded(Places<slots...>) {
  return (IS_LOADED<slots> + ...);
}

template <int... slots>
__device__ constexpr bool has_mode(Mode mode, Places<slots...>) {
  return ((MODE<slots> == mode) || ...);
}

// The narrowest operand that varies along the row: where its packs are aligned, all are.
template <int... slots>
__device__ constexpr int narrowest(Places<slots...>) {
  int found = -1, size = 16;
  ((MODE<slots> == VECTOR && !IS_UNALIGNED<slots> && !IS_REPEATED<slots> && sizeof(Element<slots>) < size
    ? found = slots, size = sizeof(Element<slots>) : 0), ...);
  return found;
}

constexpr int LOADED = count_loaded(AllSlots{}), LEAD = narrowest(AllSlots{});
constexpr bool ADDS = has_mode(ADD, AllSlots{});

// A block that adds up rows loads its weights once. Any other reads them from the cache in each pass.
template <int slot>
constexpr bool IS_HELD = HELD && IS_LOADED<slot> && (ADDS || IS_CACHED<slot>);

// What such a block reads only as it loads its next row.
template <int slot>
constexpr bool IS_READ_AHEAD = HELD && (IS_CACHED<slot> || (slot < OK_READS && MODE<slot> == SPLAT));

// An optimiser that rounds at random has registers for its draws and only one pack of its state.
constexpr bool IS_CROWDED = OK_UPDATE && LOADED > 2 && has_mode(NUMBERING, AllSlots{});

// Packs of each operand that a thread has in flight: as it copies a row to shared memory, and in a pass.
constexpr int FILL_WAYS = (PACK == 1 ? 8 : 4) / (ADDS ? 2 : 1);
constexpr int WAYS = HELD        ? HELD
                     : PACK == 1 ? (LOADED < 2 && OK_PASSES == 1 ? 8 : 4)
                     : IS_CROWDED || (ADDS && OK_PASSES > 1) ? 1
                     : LOADED < 2 ? 4
                                  : 2;

}  // namespace ok::detail
