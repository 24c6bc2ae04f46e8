// Reads a row at positions that the kernel has computed, and adds terms to one.
#pragma once

#include "cpu/operands.h"
#include "parts.h"

namespace ok {
namespace detail {

OK_FN double lane_of(const Exact& x, int lane) { return x.halves[lane / DOUBLE_LANES][lane % DOUBLE_LANES]; }

// Whether the lanes are neighbours in a row of that length.
OK_FN bool is_stretch(Exact positions, double length) {
  const double first = lane_of(positions, 0);
  const Exact gaps = positions - exact(lane_numbers());
  auto differs = gaps.halves[0] != first;
  if constexpr (HALVES == 2) differs |= gaps.halves[HALVES - 1] != first;
  return first >= 0 && first + LANES <= length && !any((B)differs);
}

// A position outside the row reads the nearest end.
template <class T>
static __attribute__((noinline)) void collect(T* elements, const T* row, const Exact& positions, double length) {
  for (int lane = 0; lane < LANES; lane++) {
    const double position = lane_of(positions, lane), below = position < length ? position : length - 1;
    __builtin_memcpy(elements + lane, row + (below > 0 ? i64(below) : 0), sizeof(T));
  }
}

// Gives `read` of the address of the elements at those positions, side by side.
template <class T, class Read>
OK_FN auto read_at(const T* row, Exact positions, Exact length, Read read) {
  if (is_stretch(positions, lane_of(length, 0))) return read(row + i64(lane_of(positions, 0)));
  T elements[LANES];
  collect(elements, row, Exact(positions), lane_of(length, 0));
  return read(elements);
}

// The sums are in float64, so that an index may repeat any number of times. Gives how many it has written, which is
// one more than the length, so that an empty row can be read too.
template <class Body>
OK_FN i64 scatter(double* sums, Exact count, Exact length, const Body& body) {
  const i64 terms = lane_of(count, 0), size = lane_of(length, 0);
  __builtin_memset(sums, 0, (size + 1) * sizeof *sums);
  for (i64 first = 0; first < terms; first += LANES) {
    Part at = {};
    at.wholes[0] = exact_range(first, 1);
    const Term term = call(body, at);
    for (int lane = 0; lane < LANES && first + lane < terms; lane++) {
      const double position = lane_of(term.position, lane);
      if (position >= 0 && position < size) sums[i64(position)] += term.value[lane];
    }
  }
  return size + 1;
}

}  // namespace detail

template <class T>
OK_FN F element(const T* row, Exact positions, Exact length) {
  return detail::read_at(row, positions, length, [](const T* from) __attribute__((always_inline)) { return load(from); });
}

template <class T>
OK_FN Exact exact_element(const T* row, Exact positions, Exact length) {
  return detail::read_at(row, positions, length, [](const T* from) __attribute__((always_inline)) { return exact_load(from, LANES); });
}

}  // namespace ok
