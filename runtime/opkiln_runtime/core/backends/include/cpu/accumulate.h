// Reductions whose error does not grow with the row: short blocks are summed plainly, and the blocks' sums
// are added with their rounding errors kept. The order depends on the row's width alone.
#pragma once

#include "cpu/storage.h"
#include "terms.h"

namespace ok::detail {

template <class Reducer>
struct Accumulator {
  F value = Reducer::identity();

  OK_METHOD void absorb(F block) { value = Reducer::join(value, block); }
  OK_METHOD F lanes() const { return value; }
};

template <>
struct Accumulator<Sum> {
  F value = num(0), lost = num(0);

  OK_METHOD void absorb(F block) {
    const F total = value + block, taken = total - value;
    lost = lost + ((value - (total - taken)) + (block - taken));
    value = total;
  }

  // Beside an infinite sum, what was lost is NaN.
  OK_METHOD F lanes() const { return where(abs(lost) < num(INF), value + lost, value); }
};

OK_FN F whole_row(Sum, F lanes) { return sum_lanes(lanes); }
OK_FN F whole_row(Max, F lanes) { return max_lanes(lanes); }
OK_FN F whole_row(Min, F lanes) { return min_lanes(lanes); }

// Halves the vectors again and again, each time giving half of one's lanes to another's rows.
template <class Reducer, int distance = LANES / 2>
OK_FN F join_pairs(F* vectors) {
  const B is_upper = (counting<B>() & distance) != 0;
#pragma GCC unroll 8
  for (int row = 0; row < distance; row++) {
    const F a = vectors[row], b = vectors[row + distance];
    vectors[row] = Reducer::join(where(is_upper, exchange<distance>(b), a), where(is_upper, b, exchange<distance>(a)));
  }
  if constexpr (distance > 1) return join_pairs<Reducer, distance / 2>(vectors);
  return vectors[0];
}

// Lane i is the `whole_row` of the vector `rows[i]`, bit for bit. The rows share their shuffles.
template <class Reducer>
OK_CALLED __attribute__((pure)) F whole_rows(const F* rows, int count) {
  F vectors[LANES];
#pragma GCC unroll 16
  for (int row = 0; row < LANES; row++) vectors[row] = rows[row < count ? row : 0];
  return join_pairs<Reducer>(vectors);
}

// The same for rows that lie end to end, with a value for each of their runs.
template <class Reducer>
OK_CALLED __attribute__((pure)) F whole_rows(const Real* values, i64 runs, int count) {
  F rows[LANES];
  for (int row = 0; row < count; row++) {
    Accumulator<Reducer> total;
    for (i64 run = 0; run < runs; run += LANES) {
      const int lanes = runs - run < LANES ? int(runs - run) : LANES;
      total.absorb(where(first_lanes(lanes), load(values + row * runs + run, lanes), Reducer::identity()));
    }
    rows[row] = total.lanes();
  }
  return whole_rows<Reducer>(rows, count);
}

template <int slot, class Reducer>
struct Slot : Accumulator<Reducer> {};

// The accumulators of one pass.
template <class Numbers, class... Reducers>
struct Accumulators;

template <int... places, class... Reducers>
struct Accumulators<Places<places...>, Reducers...> : Slot<places, Reducers>... {
  using Values = Terms<sizeof...(places)>;

  OK_FN Values identity() { return {{Reducers::identity()...}}; }
  OK_FN Values join(const Values& a, const Values& b) {
    return {{Reducers::join(a.values[places], b.values[places])...}};
  }
  OK_FN Values only(B lanes, const Values& a) {
    return {{where(lanes, a.values[places], Reducers::identity())...}};
  }
  OK_FN Values by_row(const Values& lanes) { return {{whole_row(Reducers{}, lanes.values[places])...}}; }

  // For several rows. Each reduction's vectors are side by side, `pitch` apart from the next one's.
  OK_FN void put(F* to, i64 pitch, const Values& lanes) { ((to[places * pitch] = lanes.values[places]), ...); }
  OK_FN Values by_rows(const F* from, i64 pitch, int count) { return {{whole_rows<Reducers>(from + places * pitch, count)...}}; }
  OK_FN Values by_rows(const F* from, i64 pitch, i64 runs, int count) {
    return {{whole_rows<Reducers>((const Real*)(from + places * pitch), runs, count)...}};
  }

  OK_METHOD void absorb(const Values& block) { (Slot<places, Reducers>::absorb(block.values[places]), ...); }
  OK_METHOD Values by_lane() const { return {{Slot<places, Reducers>::lanes()...}}; }
};

}  // namespace ok::detail
