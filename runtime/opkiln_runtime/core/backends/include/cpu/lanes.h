// One register of Reals, and the steps on it that depend on the instruction set.
//
// Intrinsics headers take longer to parse than a kernel takes to compile. So a step in these headers is
// written with vector operators where that gives the right instruction, and otherwise with a builtin.
//
// Assembly remains in two places. NEON's builtins are private to each compiler's arm_neon.h, and change from
// version to version. AVX-512's masked moves have a builtin for each element size and width, and g++ 10 may
// turn one into a whole load and a blend, which reads past the end of an array. No statement may ask for an
// operand in a register of another width, as `%g0` does: compilers disagree on what that means.
#pragma once

#include "real.h"

#define OK_FN static inline __attribute__((always_inline))

// A function that is called. When g++ 12 looks into one, it can miss what a loop reads, and call it too early.
#ifdef __clang__
#define OK_CALLED static __attribute__((noinline))
#else
#define OK_CALLED static __attribute__((noipa))
#endif

#if defined(__AVX512F__) && defined(__AVX512DQ__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define OK_AVX512 1
#define OK_VECTOR_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define OK_AVX2 1
#define OK_VECTOR_BYTES 32
#elif defined(__x86_64__)
#define OK_SSE2 1
#define OK_VECTOR_BYTES 16
#elif defined(__aarch64__)
#define OK_NEON 1
#define OK_VECTOR_BYTES 16
#else
#error "opkiln's CPU kernels need x86-64 or aarch64"
#endif

#if OK_DOUBLE
#define OK_BY_REAL(for_float, for_double) for_double
#else
#define OK_BY_REAL(for_float, for_double) for_float
#endif
#define OK_NEON_UNARY(name) name OK_BY_REAL(" %0.4s, %1.4s", " %0.2d, %1.2d")

namespace ok {

constexpr int LANES = OK_VECTOR_BYTES / sizeof(Real);
constexpr double INF = __builtin_inf(), NOT_A_NUMBER = __builtin_nan("");

typedef Real F __attribute__((vector_size(OK_VECTOR_BYTES)));
typedef detail::Word Bits __attribute__((vector_size(OK_VECTOR_BYTES)));
using B = decltype(F{} < F{});

OK_FN F num(double value) { return Real(value) - F{}; }  // adding 0 would lose the sign of -0
OK_FN B truth(bool value) { return B{} - int(value); }
OK_FN F where(B condition, F yes, F no) { return condition ? yes : no; }
OK_FN Bits to_bits(F x) { return (Bits)x; }
OK_FN F from_bits(Bits bits) { return (F)bits; }
OK_FN F abs(F x) { return from_bits(to_bits(x) & ~detail::SIGN_BIT); }

OK_FN F copysign(F size, F x) {
  return from_bits((to_bits(size) & ~detail::SIGN_BIT) | (to_bits(x) & detail::SIGN_BIT));
}

// a * b + c, rounded once; twice on baseline x86-64, which has no such instruction.
OK_FN F fma(F a, F b, F c) {
#if OK_SSE2
  return a * b + c;
#elif defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#elif OK_AVX512
  return OK_BY_REAL(__builtin_ia32_vfmaddps512_mask, __builtin_ia32_vfmaddpd512_mask)(a, b, c, -1, 4);
#elif OK_AVX2
  return OK_BY_REAL(__builtin_ia32_vfmaddps256, __builtin_ia32_vfmaddpd256)(a, b, c);
#elif __has_builtin(__builtin_aarch64_fmav4sf)
  return OK_BY_REAL(__builtin_aarch64_fmav4sf, __builtin_aarch64_fmav2df)(a, b, c);
#else
  asm(OK_NEON_UNARY("fmla") OK_BY_REAL(", %2.4s", ", %2.2d") : "+w"(c) : "w"(a), "w"(b));
  return c;
#endif
}

// fma for a finite product that c nearly cancels, so that the product's lowest digits count on every target.
OK_FN F fma_cancelling(F a, F b, F c) {
#if OK_SSE2
  // Dekker's product: the halves of two numbers multiply without rounding.
  F splitter = num(OK_BY_REAL(0x1p12, 0x1p27) + 1);
  F a_high = a * splitter - (a * splitter - a), a_low = a - a_high;
  F b_high = b * splitter - (b * splitter - b), b_low = b - b_high;
  F product = a * b;
  return (product + c) + (a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low);
#else
  return fma(a, b, c);
#endif
}

// The clamps return x where either side is NaN. g++ does not find x86's instructions for them by itself.
OK_FN F at_least(F x, F low) {
#if defined(__clang__) || OK_NEON
  return low > x ? low : x;
#elif OK_AVX512
  return OK_BY_REAL(__builtin_ia32_maxps512_mask, __builtin_ia32_maxpd512_mask)(low, x, x, -1, 4);
#elif OK_AVX2
  return OK_BY_REAL(__builtin_ia32_maxps256, __builtin_ia32_maxpd256)(low, x);
#else
  return OK_BY_REAL(__builtin_ia32_maxps, __builtin_ia32_maxpd)(low, x);
#endif
}

OK_FN F at_most(F x, F high) {
#if defined(__clang__) || OK_NEON
  return high < x ? high : x;
#elif OK_AVX512
  return OK_BY_REAL(__builtin_ia32_minps512_mask, __builtin_ia32_minpd512_mask)(high, x, x, -1, 4);
#elif OK_AVX2
  return OK_BY_REAL(__builtin_ia32_minps256, __builtin_ia32_minpd256)(high, x);
#else
  return OK_BY_REAL(__builtin_ia32_minps, __builtin_ia32_minpd)(high, x);
#endif
}

namespace detail {

// Without masks, setting every bit is quicker than choosing.
OK_FN F or_nan_of(F x, F other) {
#if OK_AVX512
  return where(other == other, x, other);
#else
  return from_bits(to_bits(x) | (Bits)(other != other));
#endif
}

}  // namespace detail

// NaN from either side comes out.
OK_FN F maximum(F a, F b) { return detail::or_nan_of(at_least(a, b), b); }
OK_FN F minimum(F a, F b) { return detail::or_nan_of(at_most(a, b), b); }

OK_FN F div(F a, F b) { return a / b; }

// For b in [2^-60, 2^60] or NaN, and a finite quotient. CUDA has a shorter way for those.
OK_FN F div_normal(F a, F b) { return a / b; }

OK_FN F sqrt(F x) {
#if __has_builtin(__builtin_elementwise_sqrt)
  return __builtin_elementwise_sqrt(x);
#elif OK_AVX512 && defined(__clang__)
  return OK_BY_REAL(__builtin_ia32_sqrtps512, __builtin_ia32_sqrtpd512)(x, 4);
#elif OK_AVX512
  return OK_BY_REAL(__builtin_ia32_sqrtps512_mask, __builtin_ia32_sqrtpd512_mask)(x, x, -1, 4);
#elif OK_AVX2
  return OK_BY_REAL(__builtin_ia32_sqrtps256, __builtin_ia32_sqrtpd256)(x);
#elif OK_SSE2
  return OK_BY_REAL(__builtin_ia32_sqrtps, __builtin_ia32_sqrtpd)(x);
#else
  F root;
  asm(OK_NEON_UNARY("fsqrt") : "=w"(root) : "w"(x));
  return root;
#endif
}

// The estimate instructions give different bits on different processors, so they are not used.
OK_FN F rsqrt(F x) { return num(1) / sqrt(x); }

// To the nearest integer, halves to the even one.
OK_FN F round(F x) {
  F whole;
#if OK_AVX512
  whole = OK_BY_REAL(__builtin_ia32_rndscaleps_mask, __builtin_ia32_rndscalepd_mask)(x, 8, x, -1, 4);
#elif OK_AVX2
  whole = OK_BY_REAL(__builtin_ia32_roundps256, __builtin_ia32_roundpd256)(x, 8);
#elif OK_NEON
  asm(OK_NEON_UNARY("frintn") : "=w"(whole) : "w"(x));
#else
  F shift = num(detail::WHOLE);
  whole = where(abs(x) < shift, copysign(abs(x) + shift - shift, x), x);
#endif
  return whole;
}

OK_FN F floor(F x) {
  F whole;
#if OK_AVX512
  whole = OK_BY_REAL(__builtin_ia32_rndscaleps_mask, __builtin_ia32_rndscalepd_mask)(x, 9, x, -1, 4);
#elif OK_AVX2
  whole = OK_BY_REAL(__builtin_ia32_roundps256, __builtin_ia32_roundpd256)(x, 9);
#elif OK_NEON
  asm(OK_NEON_UNARY("frintm") : "=w"(whole) : "w"(x));
#else
  whole = round(x);
  whole = where(whole > x, whole - num(1), whole);
#endif
  return whole;
}

OK_FN bool any(B condition) {
#if OK_AVX512
  typedef int Signs __attribute__((vector_size(64)));
  return __builtin_ia32_cvtd2mask512((Signs)condition) != 0;
#elif OK_NEON
  typedef u64 Pair __attribute__((vector_size(16)));
  return (((Pair)condition)[0] | ((Pair)condition)[1]) != 0;
#else
  typedef float Signs __attribute__((vector_size(OK_VECTOR_BYTES)));
#if OK_AVX2
  return __builtin_ia32_movmskps256((Signs)condition) != 0;
#else
  return __builtin_ia32_movmskps((Signs)condition) != 0;
#endif
#endif
}

namespace detail {

// 0, 1, 2... in the lanes of any vector type.
template <class Vector, int... numbers>
OK_FN Vector counting() {
  if constexpr (sizeof...(numbers) * sizeof(Vector{}[0]) == sizeof(Vector)) {
    return Vector{numbers...};
  } else {
    return counting<Vector, numbers..., sizeof...(numbers)>();
  }
}

// Lane i takes the value of lane i ^ distance.
template <int distance>
OK_FN F exchange(F x) {
#ifdef __clang__
  F exchanged = x;
#pragma unroll
  for (int i = 0; i < LANES; i++) exchanged[i] = x[i ^ distance];
  return exchanged;
#else
  return __builtin_shuffle(x, counting<Bits>() ^ distance);
#endif
}

// Lane i takes the value of lane `sources[i]`, modulo LANES.
template <class Values>
OK_FN Values permute(Values x, Bits sources) {
#ifdef __clang__
  Values permuted = x;
  sources &= LANES - 1;
#pragma unroll
  for (int i = 0; i < LANES; i++) permuted[i] = x[sources[i]];
  return permuted;
#else
  return __builtin_shuffle(x, sources);
#endif
}

OK_FN F add(F a, F b) { return a + b; }

template <F combine(F, F), int distance = LANES / 2>
OK_FN F across_lanes(F x) {
  x = combine(x, exchange<distance>(x));
  if constexpr (distance > 1) x = across_lanes<combine, distance / 2>(x);
  return x;
}

// The C library's sine or cosine in the chosen lanes, and `others` in the rest.
template <bool cosine>
static __attribute__((noinline, cold)) F library_sine(B chosen, F x, F others) {
  for (int i = 0; i < LANES; i++) {
    if (chosen[i]) others[i] = Real(cosine ? __builtin_cos(x[i]) : __builtin_sin(x[i]));
  }
  return others;
}

}  // namespace detail

OK_FN F lane_numbers() { return detail::counting<F>(); }
OK_FN B first_lanes(int count) { return detail::counting<B>() < count; }

// With the lanes numbered from `first` on.
OK_FN B lane_is(long long lane, int first = 0) {
  return detail::counting<B>() + first == (u64(lane) < 1 << 30 ? int(lane) : -1);
}

// Each gives its result in every lane, and combines the lanes in a fixed order.
OK_FN F sum_lanes(F x) { return detail::across_lanes<detail::add>(x); }
OK_FN F max_lanes(F x) { return any(x != x) ? num(NOT_A_NUMBER) : detail::across_lanes<at_least>(x); }
OK_FN F min_lanes(F x) { return any(x != x) ? num(NOT_A_NUMBER) : detail::across_lanes<at_most>(x); }

}  // namespace ok
