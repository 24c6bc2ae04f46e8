// exp2, and pow with the special cases of C.
#pragma once

#include "maths/exponential.h"
#include "maths/logarithm.h"

namespace ok {
namespace detail {

// 2^n, for an integer n that keeps it normal.
OK_FN F power_of_two(F n) { return from_bits(to_bits(n + num(ROUNDER + EXPONENT_BIAS)) << FRACTION_BITS); }

constexpr int LARGEST_EXPONENT = 2 * EXPONENT_BIAS - 4;

// 2^(n + left), for an integer |n| <= LARGEST_EXPONENT and |left| <= 1/2.
// Scaling in two steps reaches infinity and the subnormals.
OK_FN F exp2_of_parts(F n, F left) {
  F first = floor(n * num(0.5)), scale = power_of_two(first);
  return fma(scale, expm1_small(left * num(LN2)), scale) * power_of_two(n - first);
}

// a^y = 2^(y * exponent + y * log2(mantissa)), for a >= 0. The first product is kept exact, so the error
// grows with y alone and not with the size of a.
OK_FN F positive_power(F a, F y) {
  y = at_most(at_least(y, num(-0x1p80)), num(0x1p80));  // as good as infinite, but 0 times it is 0
  Scientific parts = scientific(a);
  F fraction = with_log_edges(log1p_series<log_rest>(parts.mantissa - num(1)) * num(LOG2_E), a);
  F whole = y * parts.exponent, whole_error = fma_cancelling(y, parts.exponent, -whole);
  F total = fma(y, fraction, whole);

  F limit = num(LARGEST_EXPONENT);
  F n = round(at_most(at_least(total, -limit), limit));
  F left = where(abs(total) > limit, num(0), fma(y, fraction, whole - n) + whole_error);
  return exp2_of_parts(n, left);
}

}  // namespace detail

// Exact at whole numbers. Error 1.1 / 1.0, over a sample.
OK_FN F exp2(F x) {
  x = at_most(at_least(x, num(-detail::LARGEST_EXPONENT)), num(detail::LARGEST_EXPONENT));
  F n = round(x);
  return detail::exp2_of_parts(n, x - n);
}

// Error 1.2 + 0.6 |y| in both precisions, over its own sample (0.8 |y| without fma).
// The first three powers are plain products.
OK_COSTLY F pow(F x, F y) {
  B is_product = (y == num(1)) | (y == num(2)) | (y == num(3));
  F product = where(y == num(1), x, where(y == num(2), x * x, x * x * x));
  if (!any(!is_product)) return product;

  F size = detail::positive_power(abs(x), y), half = y * num(0.5);
  F integer_power = where(round(half) == half, size, copysign(size, x));
  F fractional_power = where((x < num(0)) & (x > num(-INF)), num(NOT_A_NUMBER), size);
  F power = where(round(y) == y, integer_power, fractional_power);
  return where(is_product, product, where((x == num(1)) | (y == num(0)), num(1), power));
}

}  // namespace ok
