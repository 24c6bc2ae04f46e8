// The draws of philox.h, a vector at a time.
#pragma once

#include "cpu/exact.h"

namespace ok::detail {

OK_FN Longs widening_product(Longs words, u32 factor) {
#if defined(__clang__) || OK_NEON
  return (words & 0xffffffff) * factor;
#else
  using Ints = Register<OK_VECTOR_BYTES>;
  const Ints a = (Ints)words, b = (Ints)(factor + Longs{});
#if OK_AVX512
  return (Longs)__builtin_ia32_pmuludq512_mask(a, b, Vector<i64, 8>{}, -1);
#elif OK_AVX2
  return (Longs)__builtin_ia32_pmuludq256(a, b);
#else
  return (Longs)__builtin_ia32_pmuludq128(a, b);
#endif
#endif
}

}  // namespace ok::detail

#include "philox.h"

namespace ok {

// The indices of a vector's elements.
struct Counter {
  u64 first;
  i64 step;
  bool is_dense;   // the step is 1, and `first` a multiple of 4
  bool is_second;  // of two dense vectors that share their blocks. Then `first` is that of the other.
};

namespace detail {

template <int... lanes>
OK_FN F dense_draw(Key key, Counter at, u32 stream, Places<lanes...>) {
  // Even lanes make the first vector's blocks, and odd lanes the second's.
  const Blocks blocks = philox(key, at.first / 4 + Longs{lanes % 2 * (LANES / 4) + lanes / 2 ...}, stream);
  const Longs low = (blocks.words[0] & 0xffffffff) | blocks.words[1] << 32;
  const Longs high = (blocks.words[2] & 0xffffffff) | blocks.words[3] << 32;
  const Longs words = at.is_second ? OK_SHUFFLE(Longs, low, high, (lanes | 1) + lanes % 2 * DOUBLE_LANES...)
                                   : OK_SHUFFLE(Longs, low, high, (lanes & ~1) + lanes % 2 * DOUBLE_LANES...);
  return convert<F>((B)((Bits)words >> 8)) * num(0x1p-24);
}

constexpr u64 BITS_OF_2_52 = 0x433ull << 52;  // a whole number that is added to it stands in its low bits

}  // namespace detail

OK_COSTLY F draw(Key key, Exact index, int stream) {
  using namespace detail;
  Exact drawn;
#pragma GCC unroll 2
  for (int half = 0; half < HALVES; half++) {
    const Longs at = (Longs)(index.halves[half] + 0x1p52) - BITS_OF_2_52;
    const Blocks blocks = philox(key, at >> 2, stream);
    const auto is_odd = (at & 1) != 0;
    const Longs word = (at & 2) != 0 ? (is_odd ? blocks.words[3] : blocks.words[2]) : (is_odd ? blocks.words[1] : blocks.words[0]);
    drawn.halves[half] = (Doubles)((word >> 8 & 0xffffff) | BITS_OF_2_52) - 0x1p52;
  }
  return real(drawn) * num(0x1p-24);
}

// For a cheaper generator than Philox: the low 32 bits of each index, and a number in [0, 1) from random bits.
using LaneWords = detail::Vector<u32, LANES>;

OK_FN LaneWords low_words(Counter at) {
  return u32(at.first + at.is_second * LANES) + detail::counting<LaneWords>() * u32(at.step);
}

OK_FN F fraction(LaneWords bits) { return detail::convert<F>((detail::Vector<i32, LANES>)(bits >> 8)) * num(0x1p-24); }

OK_FN F draw(Key key, Counter at, int stream) {
  if (!OK_DOUBLE && at.is_dense) return detail::dense_draw(key, at, stream, Counted<detail::DOUBLE_LANES>::Type{});
  return draw(key, exact_range(at.first + at.is_second * LANES, at.step), stream);
}

}  // namespace ok
