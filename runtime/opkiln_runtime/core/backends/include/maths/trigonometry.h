// sin and cos. They differ only in their last steps, so a kernel that needs both does the rest once.
#pragma once

#include "coefficients.h"

namespace ok {
namespace detail {

// An angle as a number of quarter turns, and the sine and cosine of what is left.
struct Angle {
  Bits quarters;
  F sine, cosine;
};

OK_FN Angle reduce_angle(F x) {
  F rounded = fma(x, num(0.63661977236758134), num(ROUNDER)), back = num(ROUNDER) - rounded;
  F coarse = fma_cancelling(back, num(HALF_PI_HIGH), x);
  F middle = back * num(HALF_PI_MIDDLE), r = coarse + middle;
  F lost = (coarse - r + middle) + fma_cancelling(back, num(HALF_PI_MIDDLE), -middle);
  F r_low = fma(back, num(HALF_PI_LOW), lost);
  F square = r * r;
  return {to_bits(rounded), r + fma(r * square, sin_rest(square), r_low),
          num(1) + fma(square, cos_rest(square), -r * r_low)};
}

// The cosine is the sine a quarter turn later.
template <bool cosine>
OK_FN F sine(F x) {
  Angle angle = reduce_angle(x);
  Bits quarters = angle.quarters + Word(cosine);
  Bits odd = -(quarters & 1), flip = quarters >> 1 << SIGN_POSITION;
  F result = from_bits(((to_bits(angle.cosine) & odd) | (to_bits(angle.sine) & ~odd)) ^ flip);
  B huge = abs(x) > by_precision(0x1p17, 0x1p40);  // from here on, three parts of pi are too few
  if (any(huge)) return library_sine<cosine>(huge, x, result);
  return result;
}

}  // namespace detail

// Error 1.2 / 1.2.
OK_COSTLY F sin(F x) { return where(x == num(0), x, detail::sine<false>(x)); }

// Error 1.2 / 1.2.
OK_COSTLY F cos(F x) { return detail::sine<true>(x); }

}  // namespace ok
