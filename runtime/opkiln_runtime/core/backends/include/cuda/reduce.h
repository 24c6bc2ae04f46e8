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

template <int slot, class Reducer>
struct Numbered : Accumulator<Reducer> {};

// The accumulators of one pass.
template <class Numbers, class... Reducers>
struct Accumulators;

template <int... slots, class... Reducers>
struct Accumulators<Places<slots...>, Reducers...> : Numbered<slots, Reducers>... {
  static constexpr int count = sizeof...(slots);
  using Values = Terms<count>;

  OK_FN Values identity() { return {{Reducers::identity()...}}; }
  OK_FN Values join(const Values& a, const Values& b) {
    return {{Reducers::join(a.values[slots], b.values[slots])...}};
  }
  OK_FN Values exchange(const Values& own, int lanes) { return {{__shfl_xor_sync(~0u, own.values[slots], lanes)...}}; }
  OK_FN Values read(const F* from, i64 pitch) { return {{from[slots * pitch]...}}; }
  OK_FN void write(F* to, i64 pitch, const Values& own) { ((to[slots * pitch] = own.values[slots]), ...); }

  OK_METHOD void absorb(const Values& terms) { (Numbered<slots, Reducers>::absorb(terms.values[slots]), ...); }
  OK_METHOD Values total() const { return {{Numbered<slots, Reducers>::total()...}}; }
};

template <class... Reducers>
using TotalsOf = Accumulators<typename Counted<sizeof...(Reducers)>::Type, Reducers...>;

// Joins the values of the lanes whose numbers differ only in the bits of `mask`, which is under `limit`.
template <class Totals, int limit>
OK_FN typename Totals::Values join_lanes(typename Totals::Values own, int mask) {
#pragma unroll
  for (int lanes = 1; lanes < limit; lanes *= 2) {
    if (mask & lanes) own = Totals::join(own, Totals::exchange(own, lanes));
  }
  return own;
}

// The sum over all the block's threads, in a kernel with no other use for shared memory.
OK_FN F sum_over_block(F own) {
  F* const cells = (F*)ok_shared;
  own = join_lanes<TotalsOf<Sum>, 32>(terms(own), 31)[0];
  if (threadIdx.x % 32 == 0) cells[threadIdx.x / 32] = own;
  __syncthreads();
  return join_lanes<TotalsOf<Sum>, 32>(terms(threadIdx.x % 32 < blockDim.x / 32 ? cells[threadIdx.x % 32] : 0), 31)[0];
}

// Waits for the cluster's other blocks. What they wrote before it can be read after it.
OK_FN void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release;\n\tbarrier.cluster.wait.acquire;" : : : "memory");
}

// The threads that share a row. Along a row they are neighbours. Where rows lie side by side in memory,
// neighbours take neighbouring rows instead, and a team's members are `teams` apart.
class Team {
 public:
  const int member, number;

  OK_METHOD explicit Team(const Launch& launch)
      : member(threadIdx.x >> member_shift(launch) & launch.team_size - 1),
        number(threadIdx.x >> launch.team_shift & launch.teams - 1),
        launch(launch) {}

  // Gives every member the same bits. All the block's threads must call it together.
  template <class Totals>
  OK_METHOD typename Totals::Values join(typename Totals::Values own) {
    const int members = launch.team_size - 1 << member_shift(launch);  // the bits that tell them apart
    own = (members & 31) == 31 ? join_lanes<Totals, 32>(own, 31) : join_lanes<Totals, 32>(own, members);
    if (members < 32) return own;

    // Two sets of cells take turns, which spares a second barrier.
    const int shift = is_across() ? 0 : 5, pitch = blockDim.x >> shift;
    F* cells = (F*)ok_shared + (turn ^= 1) * launch.terms * pitch;
    if (!(threadIdx.x & (1 << shift) - 1)) Totals::write(cells + (threadIdx.x >> shift), pitch, own);
    __syncthreads();
    const int warps = (members & ~31) >> shift, step = warps & -warps;
    cells += threadIdx.x >> shift & ~warps;
    if (!is_across()) return join_lanes<Totals, 16>(Totals::read(cells + (threadIdx.x & warps), pitch), warps);
    own = Totals::identity();
#pragma unroll 1
    for (int cell = 0; cell < warps; cell += 2 * step) {
      own = Totals::join(own, Totals::join(Totals::read(cells + cell, pitch), Totals::read(cells + cell + step, pitch)));
    }
    return own;
  }

 private:
  const Launch& launch;
  int turn = 0;

  OK_FN int member_shift(const Launch& launch) { return PACK == 1 ? launch.member_shift : 0; }
  OK_METHOD bool is_across() const { return member_shift(launch); }
};

}  // namespace ok::detail
