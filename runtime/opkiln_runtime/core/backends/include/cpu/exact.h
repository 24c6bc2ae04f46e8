// Whole numbers in float64 lanes, whatever the kernel's precision: positions and indices that are compared or
// stored. They are exact up to 2^53.
#pragma once

#include "cpu/storage.h"
#include "terms.h"

namespace ok {
namespace detail {

constexpr int HALVES = OK_DOUBLE ? 1 : 2, DOUBLE_LANES = LANES / HALVES;
using Longs = Vector<u64, DOUBLE_LANES>;

}  // namespace detail

struct Exact {
  detail::Doubles halves[detail::HALVES];
};

#if OK_DOUBLE
#define OK_EACH_HALF(step) Exact{{step(0)}}
OK_FN Exact exact(F x) { return {{x}}; }
OK_FN F real(Exact x) { return x.halves[0]; }
#else
#define OK_EACH_HALF(step) Exact{{step(0), step(1)}}
OK_FN Exact exact(F x) { return {{detail::half_of<double>(x, 0), detail::half_of<double>(x, 1)}}; }
OK_FN F real(Exact x) { return detail::join<double>(x.halves[0], x.halves[1]); }
#endif

OK_FN Exact exact_num(double value) {
#define OK_STEP(h) value - detail::Doubles{}
  return OK_EACH_HALF(OK_STEP);
#undef OK_STEP
}

// Defines a function of `a` and `b` by what it does to their halves, `x` and `y`.
#define OK_EXACT_FUNCTION(name, expression)                                                       \
  OK_FN Exact name(Exact a, Exact b) {                                                            \
    const auto step = [&](int h) __attribute__((always_inline)) -> detail::Doubles {              \
      const detail::Doubles x = a.halves[h], y = b.halves[h], zero = {};                          \
      return (void)zero, expression;                                                              \
    };                                                                                            \
    return OK_EACH_HALF(step);                                                                    \
  }

OK_EXACT_FUNCTION(operator+, x + y)
OK_EXACT_FUNCTION(operator-, x - y)
OK_EXACT_FUNCTION(operator*, x* y)
OK_EXACT_FUNCTION(div, x / y)
OK_EXACT_FUNCTION(minimum, ((x < y) | (x != x)) ? x : y)
OK_EXACT_FUNCTION(maximum, ((x > y) | (x != x)) ? x : y)

namespace detail {
OK_EXACT_FUNCTION(one_if_less, x < y ? zero + 1 : zero)
OK_EXACT_FUNCTION(one_if_equal, x == y ? zero + 1 : zero)
OK_EXACT_FUNCTION(bits_if_not_zero, y != zero ? x : zero)
}  // namespace detail

OK_FN B operator<(Exact a, Exact b) { return real(detail::one_if_less(a, b)) != num(0); }
OK_FN B operator==(Exact a, Exact b) { return real(detail::one_if_equal(a, b)) != num(0); }
OK_FN B operator>(Exact a, Exact b) { return b < a; }
OK_FN B operator<=(Exact a, Exact b) { return (a < b) | (a == b); }
OK_FN B operator>=(Exact a, Exact b) { return b <= a; }
OK_FN B operator!=(Exact a, Exact b) { return !(a == b); }

OK_FN Exact operator-(Exact x) { return exact_num(0) - x; }
OK_FN Exact abs(Exact x) { return maximum(x, -x); }
OK_FN Exact fma(Exact a, Exact b, Exact c) { return a * b + c; }

OK_FN Exact where(B condition, Exact yes, Exact no) {
  const Exact chosen = exact(where(condition, num(1), num(0)));
  return detail::bits_if_not_zero(yes, chosen) + detail::bits_if_not_zero(no, exact_num(1) - chosen);
}

OK_FN Exact floor(Exact x) {
  const Exact shift = where(x < exact_num(0), exact_num(-0x1p52), exact_num(0x1p52));
  const Exact nearest = where(abs(x) < exact_num(0x1p52), x + shift - shift, x);
  return nearest - detail::one_if_less(x, nearest);
}

// `first`, `first + step` and so on.
OK_FN Exact exact_range(i64 first, i64 step) { return exact_num(first) + exact(lane_numbers()) * exact_num(step); }

namespace detail {

template <class T>
OK_FN double exact_element(const T* from) {
  if constexpr (sizeof(T) >= 4) {
    return double(read<T, 1>(from)[0]);
  } else {
    return load_one(from)[0];
  }
}

OK_FN double exact_element(const Numbering* from) { return double(u64(from)); }

// With floats, the low and the high words of the doubles move apart.
template <int... lanes>
OK_FN Exact permute(Exact x, Bits sources, Places<lanes...>) {
#if OK_DOUBLE
  return {{permute(x.halves[0], sources)}};
#else
  const Bits a = (Bits)x.halves[0], b = (Bits)x.halves[1];
  const Bits low = permute(OK_SHUFFLE(Bits, a, b, 2 * lanes...), sources);
  const Bits high = permute(OK_SHUFFLE(Bits, a, b, 2 * lanes + 1 ...), sources);
  return {{(Doubles)OK_SHUFFLE(Bits, low, high, lanes / 2 + lanes % 2 * LANES...),
           (Doubles)OK_SHUFFLE(Bits, low, high, DOUBLE_LANES + lanes / 2 + lanes % 2 * LANES...)}};
#endif
}

OK_FN Exact permute(Exact x, Bits sources) { return permute(x, sources, Counted<LANES>::Type{}); }

}  // namespace detail

template <class T>
OK_FN Exact exact_load(const T* from, int count) {
  using namespace detail;
  if constexpr (sizeof(T) < 4) {
    return exact(load(from, count));
  } else {
    const int low = count < DOUBLE_LANES ? count : DOUBLE_LANES;
#define OK_STEP(h) convert<Doubles>(read_first<T, DOUBLE_LANES>(from + h * low, h ? count - low : low))
    return OK_EACH_HALF(OK_STEP);
#undef OK_STEP
  }
}

// To int32 or int64, saturating. The elements are `step` apart.
template <class T>
OK_FN void exact_store(T* to, Exact x, int count, i64 step = 1) {
  constexpr T largest = T(u64(-1) >> (65 - 8 * sizeof(T)));
  for (int lane = 0; lane < count; lane++) {
    const double value = x.halves[lane / detail::DOUBLE_LANES][lane % detail::DOUBLE_LANES];
    const T whole = value >= double(largest) ? largest : value < -double(largest) ? -largest - 1 : value == value ? T(value) : 0;
    detail::write(to + lane * step, whole);
  }
}

}  // namespace ok
