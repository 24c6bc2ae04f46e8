// Reductions whose error does not grow with the row: short blocks are summed plainly, and the blocks' sums
// are added with their rounding errors kept. The order depends on the row's width alone.
#pragma once

#include "cpu/lanes.h"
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

  OK_METHOD void absorb(const Values& block) { (Slot<places, Reducers>::absorb(block.values[places]), ...); }
  OK_METHOD Values by_lane() const { return {{Slot<places, Reducers>::lanes()...}}; }
};

}  // namespace ok::detail
