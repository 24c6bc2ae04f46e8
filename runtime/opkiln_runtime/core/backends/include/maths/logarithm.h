// The logarithms, through log(1 + f) = 2 atanh(s) with s = f / (2 + f).
#pragma once

#include "coefficients.h"

namespace ok {
namespace detail {

// The number mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
struct Scientific {
  F mantissa, exponent;
};

// For a positive, finite, normal x.
OK_FN Scientific scientific_normal(F x) {
  Bits lowest = to_bits(num(0.70710678118654752));
  Bits moved = to_bits(x) + (to_bits(num(1)) - lowest);
  F exponent = from_bits(moved >> FRACTION_BITS | to_bits(num(WHOLE))) - num(WHOLE + EXPONENT_BIAS);
  return {from_bits((moved & ((Word(1) << FRACTION_BITS) - 1)) + lowest), exponent};
}

// For a positive, finite x.
OK_FN Scientific scientific(F x) {
  B subnormal = x < by_precision(0x1p-126, 0x1p-1022);
  Scientific parts = scientific_normal(where(subnormal, x * num(WHOLE), x));
  return {parts.mantissa, where(subnormal, parts.exponent - num(FRACTION_BITS), parts.exponent)};
}

// 2 s equals f - s * f, so the exact f leads and the error of s reaches only a correction.
template <F rest(F)>
OK_FN F log1p_series(F f) {
  F s = div_normal(f, num(2) + f), square = s * s;
  return fma(s, fma(square, rest(square), -f), f);
}

// log((1 + f) * 2^exponent), for 1 + f between sqrt(1/2) and sqrt(2).
OK_FN F log_of_parts(F f, F exponent) {
  return fma(exponent, num(LN2_HIGH), fma(exponent, num(LN2_LOW), log1p_series<log_rest>(f)));
}

// The logarithm of x, given what it is if x is positive and finite.
OK_FN F with_log_edges(F ordinary, F x) {
  F not_positive = where(x == num(0), num(-INF), num(NOT_A_NUMBER));
  return where(x > num(0), where(x < num(INF), ordinary, x), not_positive);
}

}  // namespace detail

// Error 1.0 / 1.2.
OK_COSTLY F log(F x) {
  detail::Scientific parts = detail::scientific(x);
  return detail::with_log_edges(detail::log_of_parts(parts.mantissa - num(1), parts.exponent), x);
}

// Exact at powers of two. Error 1.8 / 1.4, over a sample.
OK_FN F log2(F x) {
  detail::Scientific parts = detail::scientific(x);
  F natural = detail::log1p_series<detail::log_rest>(parts.mantissa - num(1));
  return detail::with_log_edges(fma(natural, num(detail::LOG2_E), parts.exponent), x);
}

// Exact at powers of ten. Error 2.1 / 1.7, over a sample.
OK_FN F log10(F x) {
  detail::Scientific parts = detail::scientific(x);
  F natural = detail::log1p_series<detail::log_rest>(parts.mantissa - num(1));
  F low = fma(natural, num(0.43429448190325183), parts.exponent * num(detail::LOG10_2_LOW));
  return detail::with_log_edges(fma(parts.exponent, num(detail::LOG10_2_HIGH), low), x);
}

// Error 1.5 / 1.2.
OK_COSTLY F log1p(F x) {
  F sum = num(1) + x;
  detail::Scientific parts = detail::scientific_normal(sum);
  // The mantissa is taken again from x, with the digits that the sum lost. For a huge x those do not
  // count, and 2^-exponent may not exist.
  F scale = from_bits(to_bits(parts.mantissa) - to_bits(sum) + to_bits(num(1)));
  F f = where(x < num(detail::WHOLE), fma(x, scale, scale - num(1)), parts.mantissa - num(1));
  return detail::with_log_edges(detail::keep_negative_zero(detail::log_of_parts(f, parts.exponent), x), sum);
}

// log1p for x in [0, 1] or NaN, in a third of the instructions. Error 1.1 / 1.1.
OK_COSTLY F log1p_unit(F x) { return detail::log1p_series<detail::log_rest_wide>(x); }

}  // namespace ok
