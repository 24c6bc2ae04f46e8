// The first stage of a result that is summed over rows, such as a weight's gradient. Each team adds its rows
// to sums of its own in shared memory; at the end the block adds up its teams and writes one row.
#pragma once

#include "cuda/cursor.h"

namespace ok::detail {

template <int place>
class ColumnSums {
 public:
  OK_METHOD explicit ColumnSums(const Cursor& cursor)
      : cursor(cursor), sums((F*)(ok_shared + int(cursor.plan.walks[place].shared))), pitch(cursor.plan.sums_pitch) {}

  OK_METHOD void clear() const {
#pragma unroll 1
    for (int slot = threadIdx.x; slot < cursor.plan.teams * pitch; slot += blockDim.x) sums[slot] = 0;
  }

  template <int count>
  OK_METHOD void add(int column, const F (&values)[count]) const {
    constexpr int length = count < RUN ? count : RUN;
#pragma unroll
    for (int first = 0; first < count; first += length) {
      const int slot = count == 1 ? slot_of(column) : slot_of(first) + u32(column) / PACK * RUN;
      auto& stored = *(Pack<F, length>*)(sums + cursor.team.number * pitch + slot);
      auto run = stored;
#pragma unroll
      for (int lane = 0; lane < length; lane++) run.items[lane] += values[first + lane];
      stored = run;
    }
  }

  OK_METHOD void write() const {
#pragma unroll 1
    for (int column = threadIdx.x; column < cursor.columns; column += blockDim.x) {
      Accumulator<Sum> sum;
#pragma unroll 1
      for (int team = 0; team < cursor.plan.teams; team++) sum.absorb(sums[team * pitch + slot_of(column)]);
      *(F*)((char*)cursor.template start<place>() + column * cursor.plan.walks[place].along) = sum.total();
    }
  }

 private:
  // A pack's sums lie in runs of 16 bytes, with neighbouring packs' runs side by side: no bank conflicts.
  static constexpr int RUN = PACK * sizeof(F) < 16 ? PACK : 16 / sizeof(F);

  const Cursor& cursor;
  F* const sums;
  const int pitch;

  OK_METHOD int slot_of(u32 column) const {
    return column % PACK / RUN * (u32(pitch) / (PACK / RUN)) + column / PACK * RUN + column % RUN;
  }
};

// Calls `action` on the sums of each such result.
template <class Action>
OK_FN void each_column_sums(const Cursor& cursor, Action action) {
  each_operand([&](auto place) {
    if constexpr (MODE<place.value> == ADD) action(ColumnSums<place.value>(cursor));
  });
}

}  // namespace ok::detail
