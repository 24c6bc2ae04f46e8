// The first stage of a result that is summed over rows, such as a weight's gradient. Each team adds its rows to
// sums of its own: in registers if the row is held there, and otherwise in shared memory. At the end the block adds
// up its teams and writes one row.
#pragma once

#include "cuda/cursor.h"

namespace ok::detail {

// With sweeps, a result has a `set` of sums for each of its streams.
template <int slot, int set = 0>
class ColumnSums {
 public:
  OK_METHOD void clear(const Cursor& cursor) {
    if (HELD) return;
#pragma unroll 1
    for (int cell = threadIdx.x; cell < cursor.launch.teams * cursor.launch.sums_pitch; cell += blockDim.x) cells(cursor)[cell] = 0;
  }

  template <int count>
  OK_METHOD void add(const Cursor& cursor, int column, int way, const F (&values)[count]) {
    if constexpr (HELD) {
#pragma unroll
      for (int lane = 0; lane < count; lane++) held[way][lane] += values[lane];
    } else {
      to_shared<count>(cursor, column, values);
    }
  }

  // Hands the sums in registers to the rest of the block. The cursor must be live.
  OK_METHOD void share(const Cursor& cursor) const {
    if constexpr (HELD) {
      cursor.each_held([&](int way, int column) { to_shared<PACK>(cursor, column, held[way]); },
                       [&](int column) { to_shared<1>(cursor, column, held[HELD]); });
    }
  }

  OK_METHOD void write(const Cursor& cursor) const {
    if (fold_of<slot>(cursor.launch).sums) return write_folded(cursor);
    write(cursor, cursor.columns, [&](int column) { return cursor.offset<slot>(column); });
  }

  template <class Offset>
  OK_METHOD void write(const Cursor& cursor, int columns, Offset offset) const {
#pragma unroll 1
    for (int column = threadIdx.x; column < columns; column += blockDim.x) {
      Accumulator<Sum> sum;
      add_teams(cursor, column, sum);
      *(F*)((char*)cursor.template start<slot>() + offset(column)) = sum.total();
    }
  }

 private:
  // A pack's sums lie in runs of 16 bytes, with neighbouring packs' runs side by side: no bank conflicts.
  static constexpr int RUN = PACK * sizeof(F) < 16 ? PACK : 16 / sizeof(F);

  F held[HELD + 1][PACK] = {};

  OK_FN F* cells(const Cursor& cursor) {
    const Launch& launch = cursor.launch;
    return (F*)(ok_shared + int(launch.strides[slot].shared)) + set * launch.teams * launch.sums_pitch;
  }

  // A head counts as the end of a whole pack.
  OK_FN int cell_of(const Cursor& cursor, int column, int lane = -1) {
    const u32 shifted = column + u32(-cursor.head) % PACK, within = lane < 0 ? shifted % PACK : lane;
    return within / RUN * (u32(cursor.launch.sums_pitch) / (PACK / RUN)) + shifted / PACK * RUN + within % RUN;
  }

  OK_FN void add_teams(const Cursor& cursor, int column, Accumulator<Sum>& sum) {
    const Launch& launch = cursor.launch;
#pragma unroll 1
    for (int team = 0; team < launch.teams; team++) sum.absorb(cells(cursor)[team * launch.sums_pitch + cell_of(cursor, column)]);
  }

  // A warp takes each sum. Its lanes share the neighbouring columns that go to it or, if those are few, the periods.
  OK_FN void write_folded(const Cursor& cursor) {
    const auto [sums, repeats] = fold_of<slot>(cursor.launch);
    const i64 period = sums * repeats, before = cursor.split ? cursor.first_column() % period : 0;
    const int lane = threadIdx.x % 32, inner = repeats >= 8 ? 32 : 1;
#pragma unroll 1
    for (i64 index = threadIdx.x / 32; index < sums; index += blockDim.x / 32) {
      Accumulator<Sum> sum;
#pragma unroll 1
      for (i64 first = index * repeats - before + lane / inner * period; first < cursor.columns; first += 32 / inner * period) {
        const int end = int(min(max(first + repeats, i64(0)), i64(cursor.columns)));
#pragma unroll 1
        for (int column = int(max(first, i64(0))) + lane % inner; column < end; column += inner) add_teams(cursor, column, sum);
      }
      const F total = join_lanes<TotalsOf<Sum>, 32>(terms(sum.total()), 31)[0];
      if (lane == 0) *(F*)((char*)cursor.template start<slot>() + offset_in_runs<slot>(cursor.launch, index * repeats)) = total;
    }
  }

  template <int count>
  OK_FN void to_shared(const Cursor& cursor, int column, const F* values) {
    constexpr int length = count < RUN ? count : RUN;
    F* const own = cells(cursor) + cursor.team.number * cursor.launch.sums_pitch;
#pragma unroll
    for (int first = 0; first < count; first += length) {
      auto& stored = *(Pack<F, length>*)(own + cell_of(cursor, column, count == 1 ? -1 : first));
      Pack<F, length> run;
      if (!HELD) run = stored;
#pragma unroll
      for (int lane = 0; lane < length; lane++) run.items[lane] = HELD ? values[first + lane] : run.items[lane] + values[first + lane];
      stored = run;
    }
  }
};

// The sums of all such results. Those of other operands cost nothing.
template <class = AllSlots>
struct AllSums;

template <int... slots>
struct AllSums<Places<slots...>> : ColumnSums<slots>... {
  template <class Action>
  OK_METHOD void each(Action action) {
    each_operand([&](auto slot) {
      if constexpr (MODE<slot.value> == ADD) action(of<slot.value>());
    });
  }

  template <int slot>
  OK_METHOD ColumnSums<slot>& of() {
    return *this;
  }
};

}  // namespace ok::detail
