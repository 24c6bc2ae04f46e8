// Reductions in a fixed order: within a thread, then through shuffles, then through shared memory.
#pragma once

#include "cuda/launch.h"

namespace ok::detail {

template <class Reducer>
struct Accumulator {
  F value = Reducer::identity();

  OK_METHOD void absorb(F term) { value = Reducer::join(value, term); }
  OK_METHOD F total() const { return value; }
};

// Keeps its rounding errors, so that the error does not grow with the row.
template <>
struct Accumulator<Sum> {
  F value = 0, lost = 0;

  OK_METHOD void absorb(F term) {
    const F sum = value + term, taken = sum - value;
    lost += (value - (sum - taken)) + (term - taken);
    value = sum;
  }

  // Beside an infinite sum, what was lost is NaN.
  OK_METHOD F total() const { return abs(lost) < num(INF) ? value + lost : value; }
};

template <int place, class Reducer>
struct Slot : Accumulator<Reducer> {};

// The accumulators of one pass.
template <class Numbers, class... Reducers>
struct Accumulators;

template <int... places, class... Reducers>
struct Accumulators<Places<places...>, Reducers...> : Slot<places, Reducers>... {
  static constexpr int count = sizeof...(places);
  using Values = Terms<count>;

  OK_FN Values identity() { return {{Reducers::identity()...}}; }
  OK_FN Values join(const Values& a, const Values& b) {
    return {{Reducers::join(a.values[places], b.values[places])...}};
  }
  OK_FN Values exchange(const Values& own, int lanes) { return {{__shfl_xor_sync(~0u, own.values[places], lanes)...}}; }
  OK_FN Values read(const F* from, i64 pitch) { return {{from[places * pitch]...}}; }
  OK_FN void write(F* to, i64 pitch, const Values& own) { ((to[places * pitch] = own.values[places]), ...); }

  OK_METHOD void absorb(const Values& terms) { (Slot<places, Reducers>::absorb(terms.values[places]), ...); }
  OK_METHOD Values total() const { return {{Slot<places, Reducers>::total()...}}; }
};

// The threads that share a row. Along a row they are neighbours. Where rows lie side by side in memory,
// neighbours take neighbouring rows instead, and a team's members are `teams` apart.
class Team {
 public:
  const int member, number;

  OK_METHOD explicit Team(const Plan& plan)
      : member(threadIdx.x >> plan.member_shift & plan.team_size - 1),
        number(threadIdx.x >> plan.team_shift & plan.teams - 1),
        plan(plan) {}

  // Gives every member the same bits. All the block's threads must call it together.
  template <class Totals>
  OK_METHOD typename Totals::Values join(typename Totals::Values own) {
    const int members = plan.team_size - 1 << plan.member_shift;  // the bits that tell them apart
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      if (members & lanes) own = Totals::join(own, Totals::exchange(own, lanes));
    }
    if (members < 32) return own;

    // Two sets of slots take turns, which spares a second barrier.
    const int shift = plan.member_shift ? 0 : 5, pitch = blockDim.x >> shift;
    F* slots = (F*)ok_shared + (turn ^= 1) * plan.terms * pitch;
    if (!(threadIdx.x & (1 << shift) - 1)) Totals::write(slots + (threadIdx.x >> shift), pitch, own);
    __syncthreads();
    const int warps = (members & ~31) >> shift, step = warps & -warps;
    slots += threadIdx.x >> shift & ~warps;
    own = Totals::identity();
#pragma unroll 1
    for (int slot = 0; slot < warps; slot += 2 * step) {
      own = Totals::join(own, Totals::join(Totals::read(slots + slot, pitch), Totals::read(slots + slot + step, pitch)));
    }
    return own;
  }

 private:
  const Plan& plan;
  int turn = 0;
};

}  // namespace ok::detail
