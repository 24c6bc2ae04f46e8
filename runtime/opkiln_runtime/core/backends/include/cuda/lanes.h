// A CUDA thread's one Real under the names that the CPU gives a register of them, and the steps on it
// that depend on the hardware.
#pragma once

#include "real.h"

#define OK_FN static __device__ __forceinline__

// Whether the hardware's estimates of 2^x and 1 / x serve as they are.
#define OK_ESTIMATES (OK_COARSE && !OK_DOUBLE)

// NVRTC has no constant expression for these.
#define INF __longlong_as_double(0x7ff0000000000000)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000)

namespace ok {

using F = Real;
using Bits = detail::Word;
using B = bool;

OK_FN F num(double value) { return Real(value); }
OK_FN B truth(bool value) { return value; }
OK_FN F where(B condition, F yes, F no) { return condition ? yes : no; }
OK_FN bool any(B condition) { return condition; }

#if OK_DOUBLE

OK_FN Bits to_bits(F x) { return __double_as_longlong(x); }
OK_FN F from_bits(Bits bits) { return __longlong_as_double(bits); }
OK_FN F abs(F x) { return ::fabs(x); }
OK_FN F copysign(F size, F x) { return ::copysign(size, x); }
OK_FN F fma(F a, F b, F c) { return __fma_rn(a, b, c); }
OK_FN F floor(F x) { return ::floor(x); }
OK_FN F round(F x) { return ::rint(x); }
OK_FN F sqrt(F x) { return __dsqrt_rn(x); }
OK_FN F rsqrt(F x) { return 1 / sqrt(x); }
OK_FN F div(F a, F b) { return a / b; }
OK_FN F div_normal(F a, F b) { return a / b; }

#else

OK_FN Bits to_bits(F x) { return __float_as_uint(x); }
OK_FN F from_bits(Bits bits) { return __uint_as_float(bits); }
OK_FN F abs(F x) { return ::fabsf(x); }
OK_FN F copysign(F size, F x) { return ::copysignf(size, x); }
OK_FN F fma(F a, F b, F c) { return __fmaf_rn(a, b, c); }
OK_FN F floor(F x) { return ::floorf(x); }
OK_FN F round(F x) { return ::rintf(x); }
OK_FN F sqrt(F x) { return __fsqrt_rn(x); }

namespace detail {

// Within 2 ULP, and exactly 1 at 0. A subnormal result becomes 0.
OK_FN F exp2_estimate(F x) {
  F power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Within 1 ULP. A subnormal argument or result counts as 0.
OK_FN F reciprocal_estimate(F x) {
  F reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// Within 2^-22.9, subnormal arguments too.
OK_FN F rsqrt_estimate(F x) {
  F root;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

}  // namespace detail

// For b in [2^-60, 2^60] or NaN, and a finite quotient. Within 0.501 ULP; 3.5 under OK_COARSE or for an `a`
// under 2^-100.
OK_FN F div_normal(F a, F b) {
  F reciprocal = detail::reciprocal_estimate(b), quotient = a * reciprocal;
  if (OK_ESTIMATES) return quotient;
  return fma(-fma(b, quotient, -a), reciprocal, quotient);  // this order of signs keeps a quotient of -0
}

// For any operands: within 1 ULP, or 3.5 under OK_COARSE. IEEE division would cost a branch and a call.
// The scale keeps the reciprocal and the correction's remainder out of the subnormals.
OK_FN F div(F a, F b) {
  F scale = abs(b) > 0x1p100f ? 0x1p-25f : (abs(a) < 0x1p-100f) | (abs(b) < 0x1p-100f) ? 0x1p25f : 1.0f;
  a *= scale;
  b *= scale;
  F quotient = a * detail::reciprocal_estimate(b);
  if (OK_ESTIMATES) return quotient;
  F corrected = div_normal(a, b);
  return abs(corrected) > 0 ? corrected : quotient;  // the correction is NaN at 0 and infinity
}

OK_FN F rsqrt(F x) {
  F estimate = detail::rsqrt_estimate(x);
  if (OK_ESTIMATES) return estimate;
  F corrected = fma(fma(-x * estimate, estimate, 1), 0.5f * estimate, estimate);
  return corrected == corrected ? corrected : estimate;
}

#endif

// fma for a finite product that c nearly cancels. Only a CPU without fma tells the two apart.
OK_FN F fma_cancelling(F a, F b, F c) { return fma(a, b, c); }

// NaN from either side comes out of maximum and minimum; of the clamps, only a NaN in x has to.
#if !OK_DOUBLE && __CUDA_ARCH__ >= 800

OK_FN F maximum(F a, F b) {
  F larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

OK_FN F minimum(F a, F b) {
  F smaller;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
  return smaller;
}

OK_FN F at_least(F x, F low) { return maximum(x, low); }
OK_FN F at_most(F x, F high) { return minimum(x, high); }

#else

OK_FN F at_least(F x, F low) { return low > x ? low : x; }
OK_FN F at_most(F x, F high) { return high < x ? high : x; }
OK_FN F maximum(F a, F b) { return b == b ? at_least(a, b) : b; }
OK_FN F minimum(F a, F b) { return b == b ? at_most(a, b) : b; }

#endif

namespace detail {

// libdevice's sine or cosine where chosen, and `others` where not.
template <bool cosine>
static __device__ __noinline__ F library_sine(B chosen, F x, F others) {
  return !chosen ? others : cosine ? ::cos(x) : ::sin(x);
}

}  // namespace detail
}  // namespace ok
