// Turns LANES vectors about their diagonal, or sums each of them into one lane.
#pragma once

#include "cpu/memory.h"
#include "terms.h"

namespace ok::detail {

// Swaps the lanes of `a` whose number has the bit `distance` with those of `b` whose number lacks it.
template <int distance, int... lanes>
OK_FN void butterfly(F& a, F& b, Places<lanes...>) {
  const F low = OK_SHUFFLE(Bits, a, b, (lanes & distance ? LANES + lanes - distance : lanes)...);
  b = OK_SHUFFLE(Bits, a, b, (lanes & distance ? LANES + lanes : lanes + distance)...);
  a = low;
}

using AllLanes = Counted<LANES>::Type;

template <int distance = 1>
OK_FN void transpose(F (&vectors)[LANES]) {
#pragma GCC unroll 16
  for (int first = 0; first < LANES; first++) {
    if (!(first & distance)) butterfly<distance>(vectors[first], vectors[first + distance], AllLanes{});
  }
  if constexpr (2 * distance < LANES) transpose<2 * distance>(vectors);
}

// Lane i has the sum of the lanes of vectors[i], for i below `count`. That is three steps for each vector.
template <int count, int distance = 1>
OK_FN F sum_each(const F* vectors) {
  if constexpr (distance == LANES) {
    return *vectors;
  } else if constexpr (count <= distance) {
    const F sums = sum_each<count, 2 * distance>(vectors);
    return sums + exchange<distance>(sums);
  } else {
    F a = sum_each<count, 2 * distance>(vectors), b = sum_each<count - distance, 2 * distance>(vectors + distance);
    butterfly<distance>(a, b, AllLanes{});
    return a + b;
  }
}

}  // namespace ok::detail
