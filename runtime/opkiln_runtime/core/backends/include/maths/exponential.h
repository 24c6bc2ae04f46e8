// exp and expm1.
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

OK_FN F shifted_by(int shift) { return num(ROUNDER + EXPONENT_BIAS + shift); }

OK_FN Octave octave(F x, F rounder) {
  F rounded = fma(x, num(LOG2_E), rounder);
  return {rounded - rounder, from_bits(to_bits(rounded) << FRACTION_BITS)};
}

// A tail is computed 2^LIFT too large and then lowered, so that it reaches that far into the subnormals:
// in gate * sigmoid(gate) * up, the other factors bring those digits back. Further out it is exactly 0,
// which costs no processor a slow subnormal step.
constexpr int LIFT = 16;
constexpr double LOWER = 1.0 / (1 << LIFT);

OK_FN F clamp_tail(F x) { return at_least(x, by_precision(-99.1, -720.2)); }

// expm1 for |r| <= ln(2) / 2.
OK_FN F expm1_small(F r) { return fma(r * r, exp_rest(r), r); }

// 2^shift * exp(x), for an x that is clamped already.
OK_FN Exponential exponential(F x, F rounder) {
  Octave k = octave(x, rounder);
  F r = fma(k.number, num(-LN2_LOW), fma(k.number, num(-LN2_HIGH), x));
  return {k.scale, expm1_small(r)};
}

// Callers take half of exp(x), because the power of two of the largest finite results is itself infinite.
OK_FN F clamp_growth(F x) { return at_most(x, by_precision(89, 710)); }

}  // namespace detail

// Error 1.1 / 1.0. Results under 2^-142 / 2^-1038 may be 0.
OK_COSTLY F exp(F x) {
#if OK_ESTIMATES
  return detail::exp2_estimate(x * num(detail::LOG2_E));
#else
  auto tail = x < num(0);
  F rounder = where(tail, detail::shifted_by(detail::LIFT), detail::shifted_by(-1));
  detail::Exponential e = detail::exponential(detail::clamp_growth(detail::clamp_tail(x)), rounder);
  return fma(e.scale, e.excess, e.scale) * where(tail, num(detail::LOWER), num(2));
#endif
}

// Error 1.6 / 1.8.
OK_COSTLY F expm1(F x) {
  F clamped = detail::clamp_growth(at_least(x, num(-64)));
  detail::Exponential half = detail::exponential(clamped, detail::shifted_by(-1));
  F result = fma(half.scale, half.excess, half.scale - num(0.5));
  return where(abs(x) < num(0x1p-60), x, result + result);  // halving would cost a subnormal its last bit
}

// exp for x <= 1 or NaN: four instructions fewer. Error 1.1 / 1.0.
OK_COSTLY F exp_negative(F x) {
#if OK_ESTIMATES
  return exp(x);
#else
  detail::Exponential e = detail::exponential(detail::clamp_tail(x), detail::shifted_by(detail::LIFT));
  return fma(e.scale, e.excess, e.scale) * num(detail::LOWER);
#endif
}

// expm1 for x <= 1 or NaN. Error 1.6 / 1.9.
OK_COSTLY F expm1_negative(F x) {
  detail::Exponential e = detail::exponential(at_least(x, num(-64)), detail::shifted_by(0));
  return detail::keep_negative_zero(fma(e.scale, e.excess, e.scale - num(1)), x);
}

}  // namespace ok
