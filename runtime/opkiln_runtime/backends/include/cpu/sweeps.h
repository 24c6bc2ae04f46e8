// Runs the sweeps of parts.h over one row, a vector at a time.
#pragma once

#include "cpu/operands.h"
#include "parts.h"

namespace ok::detail {

template <int sweep>
class Sweep {
 public:
  OK_METHOD explicit Sweep(const Cursor& row) : row(row), length(row.numbers[sweep]) { aim(AllStreams{}); }

  // Adds its pieces' terms to `totals`.
  template <class Totals, class Body>
  OK_LOOP void reduce(Totals& totals, const Body& body) {
    for (index = 0; index < length;) {
      auto block = Totals::identity();
      const i64 end = index + BLOCK / WAYS < length ? index + BLOCK / WAYS : length;
      for (count = LANES; index + LANES <= end; index += LANES) add_terms<Totals>(AllPieces{}, block, body);
      if (index < end) count = int(end - index), add_terms<Totals>(AllPieces{}, block, body), index = end;
      totals.absorb(block);
    }
  }

  // `bodies` are those of the passes that store, from this sweep's stage on.
  template <class... Bodies>
  OK_LOOP void map(const Bodies&... bodies) {
    for (index = 0, count = LANES; index + LANES <= length; index += LANES) map_vector(AllPieces{}, bodies...);
    if (index < length) count = int(length - index), map_vector(AllPieces{}, bodies...);
  }

 private:
  using AllStreams = Counted<STREAMS>::Type;
  using AllPieces = Counted<PIECES>::Type;
  using AllAccesses = Counted<OK_ACCESSES>::Type;

  const Cursor& row;
  const i64 length;
  i64 offsets[STREAMS + 1], steps[STREAMS + 1], index;
  int count;
  F results[STREAMS + 1];

  template <int... streams>
  OK_METHOD void aim(Places<streams...>) {
    ((offsets[streams] = row.numbers[OFFSET_AT<streams>], steps[streams] = row.numbers[STEP_AT<streams>]), ...);
  }

  // An odd stream is reached from its even one, so that the compiler sees that they share their loads.
  template <int stream>
  OK_METHOD auto* address() const {
    constexpr Spacing spacing = STREAM[stream].spacing;
    const i64 step = spacing == STRIDED ? steps[stream] : spacing == FIXED ? 0 : spacing == DENSE ? 1 : 2;
    return row.address<STREAM[stream].slot>(offsets[stream - (spacing == ODD)] + index * step);
  }

  template <int stream>
  OK_METHOD F load() const {
    constexpr Spacing spacing = STREAM[stream].spacing;
    constexpr int slot = STREAM[stream].slot;
    if constexpr (MODE<slot> == SPLAT) {
      return row.splat[slot];
    } else if constexpr (spacing == FIXED) {
      return load_one(address<stream>());
    } else if constexpr (spacing == DENSE) {
      return load_some(address<stream>(), count);
    } else if constexpr (spacing == STRIDED) {
      Element<slot> elements[LANES] = {};
      for (int lane = 0; lane < count; lane++) {
        __builtin_memcpy(elements + lane, address<stream>() + lane * steps[stream], sizeof *elements);
      }
      return ok::load(elements);
    } else {
      const F low = load_some(address<stream>(), 2 * count < LANES ? 2 * count : LANES);
      const F high = 2 * count > LANES ? load_some(address<stream>() + LANES, 2 * count - LANES) : num(0);
      return every_second<spacing == ODD>(low, high, Counted<LANES>::Type{});
    }
  }

  template <int first, int... lanes>
  OK_FN F every_second(F low, F high, Places<lanes...>) {
    return OK_SHUFFLE(Bits, low, high, 2 * lanes + first...);
  }

  template <int first, int... lanes>
  OK_FN F interleaved(F even, F odd, Places<lanes...>) {
    return OK_SHUFFLE(Bits, even, odd, first + lanes / 2 + lanes % 2 * LANES...);
  }

  template <int stream>
  OK_METHOD F result() const {
    if constexpr (MODE<STREAM[stream].slot> == ADD) {
      return row.first ? results[stream] : load<stream>() + results[stream];
    } else {
      return results[stream];
    }
  }

  template <int stream>
  OK_METHOD void store() const {
    constexpr Spacing spacing = STREAM[stream].spacing;
    constexpr int slot = STREAM[stream].slot;
    if constexpr (STREAM[stream].sweep != sweep || slot < OK_READS || spacing == ODD) {
    } else if constexpr (IS_WHOLE<Element<slot>>) {  // `collect` has stored it
    } else if constexpr (spacing == EVEN) {
      const F even = result<stream>(), odd = result<stream + 1>();
      const auto lanes = Counted<LANES>::Type{};
      store_some(address<stream>(), interleaved<0>(even, odd, lanes), 2 * count < LANES ? 2 * count : LANES);
      if (2 * count > LANES) {
        store_some(address<stream>() + LANES, interleaved<LANES / 2>(even, odd, lanes), 2 * count - LANES);
      }
    } else if constexpr (spacing == STRIDED) {
      Element<slot> elements[LANES];
      ok::store(elements, result<stream>());
      for (int lane = 0; lane < count; lane++) write(address<stream>() + lane * steps[stream], elements[lane]);
    } else {
      store_some(address<stream>(), result<stream>(), count);
    }
  }

  template <int piece, int access>
  OK_METHOD void fill(Part& at) const {
    constexpr int stream = PIECE[piece].streams[access] - 1;
    at.is_covered[access] = stream >= 0, at.values[access] = num(0), at.wholes[access] = exact_num(0);
    if constexpr (stream >= 0) {
      constexpr int slot = STREAM[stream].slot;
      if constexpr (slot == POSITION) at.wholes[access] = exact_range(offsets[stream] + index * steps[stream], steps[stream]);
      if constexpr (slot >= 0 && slot < OK_READS) at.values[access] = load<stream>();
    }
  }

  template <int piece, int access>
  OK_METHOD void collect(const Part& at) {
    constexpr int stream = PIECE[piece].streams[access] - 1;
    if constexpr (stream >= 0) {
      constexpr int slot = STREAM[stream].slot;
      if constexpr (slot >= OK_READS) {
        results[stream] = at.values[access];
        if constexpr (IS_WHOLE<Element<slot>>) {
          exact_store(row.address<slot>(offsets[stream] + index * steps[stream]), at.wholes[access], count, steps[stream]);
        }
      }
    }
  }

  template <class Totals, int... pieces, class Body>
  OK_METHOD void add_terms(Places<pieces...>, typename Totals::Values& block, const Body& body) const {
    (add_piece<pieces, Totals>(AllAccesses{}, block, body), ...);
  }

  template <int piece, class Totals, int... accesses, class Body>
  OK_METHOD void add_piece(Places<accesses...>, typename Totals::Values& block, const Body& body) const {
    if constexpr (PIECE[piece].sweep == sweep) {
      Part at;
      (fill<piece, accesses>(at), ...);
      const auto term = call(body, at);
      block = Totals::join(block, count == LANES ? term : Totals::only(first_lanes(count), term));
    }
  }

  template <int... pieces, class... Bodies>
  OK_METHOD void map_vector(Places<pieces...>, const Bodies&... bodies) {
    (map_piece<pieces>(AllAccesses{}, bodies...), ...);
    store_all(AllStreams{});
  }

  template <int piece, int... accesses, class... Bodies>
  OK_METHOD void map_piece(Places<accesses...>, const Bodies&... bodies) {
    if constexpr (PIECE[piece].sweep == sweep) {
      Part at;
      (fill<piece, accesses>(at), ...);
      call(nth<PIECE[piece].pass - STAGE_OF[sweep]>(bodies...), at);
      (collect<piece, accesses>(at), ...);
    }
  }

  template <int... streams>
  OK_METHOD void store_all(Places<streams...>) const {
    (store<streams>(), ...);
  }
};

// Runs `action` on each sweep of a stage.
template <int stage, int sweep = 0, class Action>
OK_FN __attribute__((flatten)) void each_sweep(const Cursor& row, const Action& action) {
  if constexpr (sweep < SWEEPS) {
    if constexpr (STAGE_OF[sweep] == stage) action(Sweep<sweep>(row));
    each_sweep<stage, sweep + 1>(row, action);
  }
}

}  // namespace ok::detail
