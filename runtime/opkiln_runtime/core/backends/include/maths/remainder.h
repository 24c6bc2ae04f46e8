// NumPy's % and //, from the exact remainder of a division.
#pragma once

#include "maths/logarithm.h"

namespace ok {
namespace detail {

// C's fmod, by long division. One round serves any quotient under 2^18 / 2^47.
OK_FN F truncated_remainder(F a, F b) {
  F divisor = abs(b), left = where((abs(a) < num(INF)) & (divisor > num(0)), abs(a), num(NOT_A_NUMBER));
  F unit = scientific(divisor).mantissa * num(32 / WHOLE);
  for (B more = left >= divisor; any(more); more = abs(left) >= divisor) {
    // The divisor times a power of two, so that the quotient's digits fit and the subtraction is exact.
    F step = at_least(unit * from_bits(to_bits(left) & to_bits(num(INF))), divisor);
    B huge = abs(left) > num(0x1p80);  // without fma, the product would overflow
    F scale = where(huge, num(0x1p-40), num(1));
    F reduced = fma_cancelling(-round(div(left, step)), step * scale, left * scale);
    left = where(more, reduced * where(huge, num(0x1p40), num(1)), left);
  }
  return copysign(where(left < num(0), left + divisor, left), a);
}

// Whether rounding the quotient down differs from rounding it towards 0.
OK_FN B wraps(F remainder, F b) { return (remainder != num(0)) & ((remainder < num(0)) != (b < num(0))); }

}  // namespace detail

// Has the sign of b. Correctly rounded.
OK_FN F mod(F a, F b) {
  F remainder = detail::truncated_remainder(a, b);
  return copysign(where(detail::wraps(remainder, b), remainder + b, remainder), b);
}

// The floor of the unrounded quotient. Exact under 2^21 / 2^50, and within 2 ULP beyond.
OK_FN F floor_divide(F a, F b) {
  F remainder = detail::truncated_remainder(a, b);
  F quotient = round(div(where(b == num(0), a, a - remainder), b));
  F sign_of_quotient = from_bits(to_bits(a) ^ to_bits(b));
  return copysign(where(detail::wraps(remainder, b), quotient - num(1), quotient), sign_of_quotient);
}

}  // namespace ok
