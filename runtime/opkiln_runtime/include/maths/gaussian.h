// The normal distribution and the error function.
//
// A tail is a bell curve divided by its hazard, which is written a + P(a) / Q(a): the exact `a` carries
// most of it and damps the rounding errors of the fraction.
#pragma once

#include "maths/exponential.h"

namespace ok {
namespace detail {

// factor * exp(-rate * a * a - offset), for a rate that is a power of two and an offset in two parts.
// The exponent reaches 88 / 709, so rounding a * a would cost as many ULP. With the constant factor in the
// exponent, the scale is a power of two and `factor` joins it without a rounding.
OK_FN F bell_times(F factor, F a, double rate, double offset_high, double offset_low) {
  double offset = offset_high + offset_low;
#if OK_ESTIMATES
  return factor * exp2_estimate(fma(a * a, num(-rate * LOG2_E), num(-offset * LOG2_E)));
#else
  F slope = a * num(-rate);
  Octave k = octave(fma(a, slope, num(-offset)), shifted_by(LIFT));
  F high = fma(k.number, num(-LN2_HIGH), num(-offset_high));
  F low = fma(k.number, num(-LN2_LOW), num(-offset_low));
  F scale = factor * num(LOWER) * k.scale;
  return fma(scale, expm1_small(fma_cancelling(a, slope, high) + low), scale);
#endif
}

// At these limits the bell curves' scale has just become 0.
OK_FN F clamp_normal(F a) { return at_most(a, by_precision(14.014, 37.928)); }
OK_FN F clamp_erfc(F a) { return at_most(a, by_precision(9.927, 26.826)); }

OK_FN F density_times(F factor, F a) {
  return bell_times(factor, a, 0.5, LOG_ROOT_TWO_PI_HIGH, LOG_ROOT_TWO_PI_LOW);
}

OK_FN F erfc_positive(F a) {
  a = clamp_erfc(a);
  F bottom = erfc_hazard_bottom(a);
  return div_normal(bell_times(bottom, a, 1, LOG_ROOT_PI_HIGH, LOG_ROOT_PI_LOW),
                    fma(a, bottom, erfc_hazard_top(a)));
}

}  // namespace detail

// exp(-a * a / 2) / sqrt(2 pi), for a >= 0 or NaN. Error 1.2 / 1.2.
// Results under 2^-142 / 2^-1038 may be 0.
OK_COSTLY F normal_density(F a) { return detail::density_times(num(1), detail::clamp_normal(a)); }

// ndtr(-a), for a >= 0 or NaN; it shares the density's exponential.
// Error 3.9 / 3.7, and 4.9 / 4.4 in gelu.
OK_COSTLY F normal_tail(F a) {
  a = detail::clamp_normal(a);
  F bottom = detail::normal_hazard_bottom(a);
  return div_normal(detail::density_times(bottom, a), fma(a, bottom, detail::normal_hazard_top(a)));
}

// Error 4.9 / 3.7. Results under 2^-142 / 2^-1038 may be 0.
OK_COSTLY F erfc(F x) {
  F tail = detail::erfc_positive(abs(x));
  return where(x < num(0), num(2) - tail, tail);
}

// Error 1.1 / 1.0.
OK_COSTLY F erf(F x) {
  F a = abs(x), near_zero = fma(a, detail::erf_rest(a * a), a);
  return copysign(where(a < num(1), near_zero, num(1) - detail::erfc_positive(a)), x);
}

}  // namespace ok
