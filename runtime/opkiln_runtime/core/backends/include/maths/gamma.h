// lgamma and digamma.
//
// Each is first taken at 1 + t, where t is x - 1 from 1 on and |x| below: by a fraction with the zeros
// factored out for t < 3, and by Stirling's series beyond. The recurrence then gives 0 < x < 1, and the
// reflection formula x < 0. That cancels near a negative zero, but by less than a move of x by 4 ULP changes.
#pragma once

#include "maths/logarithm.h"

namespace ok {

// sin(pi r) / pi, for |r| <= 1/2 or NaN.
OK_FN F sin_pi_over_pi(F r) { return fma(r * (r * r), detail::sin_pi_rest(r * r), r); }

namespace detail {

OK_FN F gamma_offset(F x) { return where(x < num(1), abs(x), x - num(1)); }

// lgamma(1 + t), for t >= 0.
OK_FN F log_factorial(F t) {
  F near = t * (t - num(1)) * div_normal(lgamma_near_top(t), lgamma_near_bottom(t));
  F inverse = div(num(1), t);
  F square = inverse * inverse, offset = num(LOG_ROOT_TWO_PI_HIGH + LOG_ROOT_TWO_PI_LOW + 0.5);
  F rest = fma(inverse, div_normal(stirling_rest_top(square), stirling_rest_bottom(square)), offset);
  return where(t < num(3), near, fma(t + num(0.5), log(t) - num(1), rest));
}

// lgamma on [-2.8125, -2.375], where it stays so near 0 that the reflection formula would cancel throughout.
OK_FN F lgamma_dip(F x) {
  F t = x + num(2.8125);
  F left = t - num(LGAMMA_LEFT_ROOT_HIGH) - num(LGAMMA_LEFT_ROOT_LOW);
  F right = t - num(LGAMMA_RIGHT_ROOT_HIGH) - num(LGAMMA_RIGHT_ROOT_LOW);
  return left * right * div_normal(lgamma_dip_top(t), lgamma_dip_bottom(t));
}

}  // namespace detail

// log |gamma(x)|; inf at the poles. Error 3.8 / 2.9 for x > 0, over a sample.
OK_FN F lgamma(F x) {
  F shifted = detail::log_factorial(detail::gamma_offset(x));
  B negative = x < num(0), dip = (x > num(-2.8125)) & (x < num(-2.375));
  F divisor = where(negative, sin_pi_over_pi(abs(x - round(x))), at_most(x, num(1)));
  F result = where(negative, -shifted, shifted) - log(divisor);
  if (any(dip)) result = where(dip, detail::lgamma_dip(x), result);
  return where((x == num(1)) | (x == num(2)), num(0), where(negative & (x == round(x)), num(INF), result));
}

// -inf at 0, inf at -0, and NaN at the other poles. Error 4.7 / 3.0 for x > 0, over a sample.
OK_FN F digamma(F x) {
  F t = detail::gamma_offset(x), inverse = div(num(1), t), square = inverse * inverse;
  F from_root = t - num(detail::DIGAMMA_ROOT_HIGH) - num(detail::DIGAMMA_ROOT_LOW);
  F near = from_root * div_normal(detail::digamma_near_top(t), detail::digamma_near_bottom(t));
  F rest = div_normal(detail::digamma_rest_top(square), detail::digamma_rest_bottom(square));
  F far = log(t) + fma(square, rest, inverse * num(0.5));
  F shifted = where(t < num(3), near, far);

  // pi / tan(pi x) for a negative x, and else 1 / x.
  B negative = x < num(0);
  F r = x - round(x), cosine = num(3.141592653589793) * sin_pi_over_pi(num(0.5) - abs(r));
  F pole = div(where(negative, cosine, num(1)), where(negative, sin_pi_over_pi(r), x));
  return where(negative & (r == num(0)), num(NOT_A_NUMBER), where(x < num(1), shifted - pole, shifted));
}

}  // namespace ok
