// Signs, and the small steps that the approximations share.
#pragma once

namespace ok {

// 1 or -1; zeros and NaN stay as they are.
OK_FN F sign(F x) { return where(abs(x) > num(0), copysign(num(1), x), x); }

// u, made harmless as a factor of z: 0 where z is 0, so that an infinite u gives 0. A NaN stays.
OK_FN F zero_where_zero(F u, F z) { return where((z == num(0)) & (u == u), num(0), u); }

namespace detail {

constexpr double LOG2_E = 1.4426950408889634, LN2 = 0.6931471805599453;

// Adding this to a small number rounds it to an integer, which then stands in the sum's lowest bits.
constexpr double ROUNDER = 1.5 * WHOLE;

OK_FN F by_precision(double for_float, double for_double) { return num(OK_DOUBLE ? for_double : for_float); }

template <class... Higher>
OK_FN F horner(F x, double lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return num(lowest);
  } else {
    return fma(horner(x, higher...), x, num(lowest));
  }
}

// For a result that has the sign of x already, except that a sum has turned -0 into 0.
OK_FN F keep_negative_zero(F result, F x) { return from_bits(to_bits(result) | (to_bits(x) & SIGN_BIT)); }

}  // namespace detail

// To the nearest even multiple of `step` times x's power of 2, or times `smallest` if that is more. x is small.
OK_FN F round_to_bits(F x, F step, F smallest) {
  constexpr detail::Word exponent = detail::Word(2 * detail::EXPONENT_BIAS + 1) << detail::FRACTION_BITS;
  const F shift = at_least(from_bits(to_bits(x) & exponent), smallest) * step * num(detail::ROUNDER);
  return copysign(x + shift - shift, x);
}
}  // namespace ok
