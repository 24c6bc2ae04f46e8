// The normal distribution and the error function.
//
// A tail is a bell curve divided by its hazard, which is written a + P(a) / Q(a): the exact `a` carries
// most of it and damps the rounding errors of the fraction.
#pragma once

#include "maths/exponential.h"
#include "maths/logarithm.h"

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

// density(a) / tail(a), for a >= 0 or NaN. Past the fraction's range its asymptotic series takes over.
OK_FN F normal_hazard(F a) {
  B far = a > by_precision(13, 37);
  F near = at_most(a, num(37));
  F ratio = div(where(far, num(1), normal_hazard_top(near)), where(far, a, normal_hazard_bottom(near)));
  return fma(ratio, where(far, horner(ratio * ratio, 1, -2, 10, -74, 706, -8162), num(1)), a);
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

// Error 4.0 / 3.1, over a sample. Results under 2^-142 / 2^-1038 may be 0.
OK_FN F log_ndtr(F x) {
  F a = abs(x), offset = num(detail::LOG_ROOT_TWO_PI_HIGH + detail::LOG_ROOT_TWO_PI_LOW);
  // Near 0 the logarithm magnifies the tail's error, and erf's polynomial has less.
  F scaled = a * num(0.35355339059327376), square = a * a * num(0.5);
  F tail = where(a < num(0.7), num(0.5) - fma(scaled, detail::erf_rest(square), scaled), normal_tail(a));
  return where(x < num(0), -fma(a * num(0.5), a, offset + log(detail::normal_hazard(a))), log1p(-tail));
}

// The derivative of log_ndtr. Error 4.0 / 2.4, over a sample.
OK_FN F log_ndtr_derivative(F x) {
  F a = abs(x);
  return where(x < num(0), detail::normal_hazard(a), div_normal(normal_density(a), num(1) - normal_tail(a)));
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
