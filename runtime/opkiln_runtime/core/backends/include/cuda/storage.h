// Converts array elements of any type to F, and back with one rounding. A value for an integer or float8 array must be
// one that the array can hold. Narrowing rounds to nearest even and keeps NaN; neither direction flushes subnormals.
#pragma once

#include "cuda/lanes.h"

namespace ok {

template <class T>
OK_FN F widen(T value) {
  return F(value);
}

OK_FN F widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

OK_FN F widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// The high byte of a float16.
OK_FN F widen(e5m2 value) { return widen(f16{u16(value.bits << 8)}); }

// With one more bit of exponent, it is a float16 of 1/256 of its value. Its largest pattern is NaN.
OK_FN F widen(e4m3 value) {
  const F x = widen(f16{u16((value.bits & 0x7f) << 7 | (value.bits & 0x80) << 8)}) * 256;
  return where(abs(x) == 480, num(NOT_A_NUMBER), x);
}

namespace detail {

// A float that rounds to 16 bits as x itself would.
OK_FN float before_half(F x) {
#if OK_DOUBLE
  return float(from_bits(round_to_odd(to_bits(x))));
#else
  return x;
#endif
}

template <class T>
OK_FN T narrow_as(T, F x) {
  return T(x);
}

OK_FN f16 narrow_as(f16 half, F x) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(before_half(x)));
  return half;
}

OK_FN e5m2 narrow_as(e5m2, F x) { return {u8(narrow_as(f16{}, x).bits >> 8)}; }

OK_FN e4m3 narrow_as(e4m3, F x) {
  const u32 bits = narrow_as(f16{}, where(x == x, x, 480) * num(1. / 256)).bits;
  return {u8((bits >> 7 & 0x7f) | (bits >> 8 & 0x80))};
}

OK_FN bf16 narrow_as(bf16 half, F x) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(before_half(x)));
#else
  u32 bits = __float_as_uint(before_half(x));
  half.bits = x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
#endif
  return half;
}

#if __CUDA_ARCH__ >= 800

OK_FN u32 pack_as(f16, F low, F high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(before_half(high)), "f"(before_half(low)));
  return pair;
}

OK_FN u32 pack_as(bf16, F low, F high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(before_half(high)), "f"(before_half(low)));
  return pair;
}

#else

template <class T>
OK_FN u32 pack_as(T half, F low, F high) {
  return narrow_as(half, low).bits | u32(narrow_as(half, high).bits) << 16;
}

#endif

OK_FN F upper_as(f16, u32 pair) { return widen(f16{u16(pair >> 16)}); }
OK_FN F upper_as(bf16, u32 pair) { return __uint_as_float(pair & 0xffff0000); }

}  // namespace detail

template <class T>
OK_FN T narrow(F x) {
  return detail::narrow_as(T{}, x);
}

// Two neighbouring f16 or bf16 elements as one word; `low` is the first in memory.
template <class T>
OK_FN u32 narrow_pair(F low, F high) {
  return detail::pack_as(T{}, low, high);
}

template <class T>
OK_FN void widen_pair(u32 pair, F& low, F& high) {
  low = widen(T{u16(pair)});
  high = detail::upper_as(T{}, pair);
}

}  // namespace ok
