// Rows over several axes that do not merge. A column is an index into them all, the fastest in memory first.
// backends/cuda/runs.py writes the numbers.
#pragma once

#include "cuda/launch.h"

namespace ok::detail {

constexpr int RUN_AXES = OK_RUN_AXES, ROW_AXES = RUN_AXES + 1;

// Where each of a launch's numbers is. The strides of POSITIONS lead from a column to its position in C order.
constexpr int POSITIONS = OPERANDS;
template <int slot>
constexpr int ROW_STRIDES_AT = 3 * RUN_AXES + slot * ROW_AXES;
template <int slot>
constexpr int FOLD_AT = ROW_STRIDES_AT<POSITIONS + 1> + 2 * slot;

// The bytes from a row's start to one of its columns.
template <int slot>
OK_FN i64 offset_in_runs(const Launch& launch, u64 column) {
  const i64* strides = launch.numbers + ROW_STRIDES_AT<slot>;
  i64 offset = 0;
#pragma unroll
  for (int axis = 0; axis < RUN_AXES; axis++) {
    const u64 size = launch.numbers[3 * axis], magic = launch.numbers[3 * axis + 1];
    const u64 quotient = (__umul64hi(column, magic) + column) >> int(launch.numbers[3 * axis + 2]);
    offset += (column - quotient * size) * strides[axis];
    column = quotient;
  }
  return offset + column * strides[RUN_AXES];
}

// The column that has this position in C order.
OK_FN u64 column_in_runs(const Launch& launch, u64 position) {
  u64 column = 0, faster = 1;  // the columns that the axes so far span
#pragma unroll 1
  for (int axis = 0; axis < ROW_AXES; axis++) {
    const u64 size = axis < RUN_AXES ? launch.numbers[3 * axis] : launch.width / faster;
    column += position / launch.numbers[ROW_STRIDES_AT<POSITIONS> + axis] % size * faster;
    faster *= size;
  }
  return column;
}

// How a result is also summed along some of the row's axes, as the gradient of a weight for each channel is. The
// columns go to its `sums` in turn, `repeats` neighbours to each. Without such axes, there are no sums.
struct Fold {
  i64 sums, repeats;
};

template <int slot>
OK_FN Fold fold_of(const Launch& launch) {
  if constexpr (RUN_AXES > 0) return {launch.numbers[FOLD_AT<slot>], launch.numbers[FOLD_AT<slot> + 1]};
  return {};
}

}  // namespace ok::detail
