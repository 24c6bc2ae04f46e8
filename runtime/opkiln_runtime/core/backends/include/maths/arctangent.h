// atan2, from which the other inverse trigonometric functions are built.
#pragma once

#include "coefficients.h"

namespace ok {

// With the special cases of C. Error 1.9 / 1.5, over a sample.
OK_FN F atan2(F y, F x) {
  F rise = abs(y), run = abs(x);
  B steep = rise > run;
  F ratio = div(where(steep, run, rise), where(steep, rise, run));
  F square = ratio * ratio;
  F rest = div_normal(detail::atan_rest_top(square), detail::atan_rest_bottom(square));
  F angle = fma(ratio * square, rest, ratio);  // to the nearest axis
  angle = where(rise == run, where(run == num(0), num(0), num(detail::HALF_PI_HIGH / 2)), angle);

  B leftwards = copysign(num(1), x) < num(0);
  F quarters = where(steep, num(1), where(leftwards, num(2), num(0)));
  F low = fma(quarters, num(detail::HALF_PI_MIDDLE), where(steep != leftwards, -angle, angle));
  return copysign(fma(quarters, num(detail::HALF_PI_HIGH), low), y);
}

}  // namespace ok
