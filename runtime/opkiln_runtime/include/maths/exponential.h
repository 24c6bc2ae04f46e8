// exp and expm1. Both come from one Exponential, so a kernel that needs both computes it once.
#pragma once

#include "coefficients.h"

namespace ok {
namespace detail {

// The number scale * (1 + excess), where scale is a power of two or 0.
struct Exponential {
  F scale, excess;
};

// The integer k nearest to x / ln 2, and 2^(k + shift). The power is 0 for k + shift = -EXPONENT_BIAS,
// and meaningless below that, so callers clamp x to land just there.
struct Octave {
  F number, scale;
};

OK_FN Octave octave(F x, int shift = 0) {
  F rounder = num(ROUNDER + EXPONENT_BIAS + shift);
  F rounded = fma(x, num(LOG2_E), rounder);
  return {rounded - rounder, from_bits(to_bits(rounded) << FRACTION_BITS)};
}

// expm1 for |r| <= ln(2) / 2.
OK_FN F expm1_small(F r) { return fma(r * r, exp_rest(r), r); }

// 2^shift * exp(x), for an x that is clamped already.
OK_FN Exponential exponential(F x, int shift) {
  Octave k = octave(x, shift);
  F r = fma(k.number, num(-LN2_LOW), fma(k.number, num(-LN2_HIGH), x));
  return {k.scale, expm1_small(r)};
}

// Half of exp(x), because the power of two of the largest finite results is itself infinite.
OK_FN Exponential half_exponential(F x) {
  return exponential(at_most(at_least(x, by_precision(-87.3, -708.4)), by_precision(89, 710)), -1);
}

OK_FN Exponential negative_exponential(F x) { return exponential(at_least(x, by_precision(-88, -709)), 0); }

}  // namespace detail

// Error 1.1 / 1.0. Results under 2^-125 / 2^-1021 may be 0.
OK_FN F exp(F x) {
#if OK_ESTIMATES
  return detail::exp2_estimate(x * num(detail::LOG2_E));
#else
  detail::Exponential half = detail::half_exponential(x);
  F result = fma(half.scale, half.excess, half.scale);
  return result + result;
#endif
}

// Error 1.6 / 1.8.
OK_FN F expm1(F x) {
  detail::Exponential half = detail::half_exponential(x);
  F result = fma(half.scale, half.excess, half.scale - num(0.5));
  return where(abs(x) < num(0x1p-60), x, result + result);  // halving would cost a subnormal its last bit
}

// exp for x <= 1 or NaN: two instructions fewer. Error 1.1 / 1.0.
OK_FN F exp_negative(F x) {
#if OK_ESTIMATES
  return exp(x);
#else
  detail::Exponential e = detail::negative_exponential(x);
  return fma(e.scale, e.excess, e.scale);
#endif
}

// expm1 for x <= 1 or NaN. Error 1.6 / 1.9.
OK_FN F expm1_negative(F x) {
  detail::Exponential e = detail::negative_exponential(x);
  return detail::keep_negative_zero(fma(e.scale, e.excess, e.scale - num(1)), x);
}

}  // namespace ok
