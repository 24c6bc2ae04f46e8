// Runs the sweeps of parts.h over one row, two vectors at a time, or four under OK_LONG_SWEEPS. A short sweep,
// such as half an attention head, would leave too much of itself to the loop over single vectors.
#pragma once

#include "cpu/operands.h"
#include "parts.h"

namespace ok::detail {

// The elements `from[lane * step]` in the lanes from `first` to before `end`, and zeros in the others.
template <class T>
static __attribute__((noinline, pure)) F load_between(const T* from, i64 step, int first, int end) {
  if (first >= end) return num(0);
  if (step == 1) {
    const F values = load_some(from + first, end - first);
    if (first == 0) return values;
    Real shifted[2 * LANES];
    write(shifted, num(0)), write(shifted + first, values);
    return read<Real>(shifted);
  }
  T elements[LANES] = {};
  for (int lane = first; lane < end; lane++) {
    __builtin_memcpy(elements + lane, from + lane * step, sizeof *elements);
  }
  return load(elements);
}

// A sweep over single elements or merged pieces is short, so it has only the loop over single vectors.
constexpr bool is_short(SweepTable sweep) {
  bool moves = false;
  for (int stream = sweep.first_stream; stream < sweep.first_stream + sweep.streams; stream++) {
    if (STREAM[stream].spacing == BOUNDED) return true;
    moves = moves || STREAM[stream].spacing != FIXED;
  }
  return !moves;
}

template <int sweep>
class Sweep {
 public:
  OK_METHOD explicit Sweep(const Cursor& row) : row(row), length(row.numbers[sweep]) { aim(Streams{}); }

  // Adds its pieces' terms to `totals`, but for those of the last block. It counts the blocks.
  template <class Totals, class Body>
  OK_LOOP void reduce(Totals& totals, typename Totals::Values& block, i64& blocks, const Body& body) const {
    for (i64 index = 0; index < length;) {
      if (blocks++) totals.absorb(block), block = Totals::identity();
      const i64 end = index + BLOCK / 2 < length ? index + BLOCK / 2 : length;
      if constexpr (!is_short(SWEEP[sweep])) {
        for (; index + 2 * LANES <= end; index += 2 * LANES) {
          const auto first = terms_at<Totals>(Pieces{}, {index, LANES}, body);
          block = Totals::join(block, Totals::join(first, terms_at<Totals>(Pieces{}, {index + LANES, LANES}, body)));
        }
      }
#pragma GCC unroll 1
      for (; index < end; index += LANES) {
        const Stretch here = rest(index);
        block = Totals::join(block, Totals::only(first_lanes(here.count), terms_at<Totals>(Pieces{}, here, body)));
      }
    }
  }

  // `bodies` are those of the passes that store, from this sweep's stage on.
  template <class... Bodies>
  OK_LOOP void map(const Bodies&... bodies) const {
    i64 index = 0;
    if constexpr (!is_short(SWEEP[sweep])) index = map_groups(bodies...);
#pragma GCC unroll 1
    for (; index < length; index += LANES) store_all(Streams{}, results_at(Pieces{}, rest(index), bodies...));
  }

 private:
  // Gives the index at which the whole groups of vectors end.
  template <class... Bodies>
  OK_LOOP i64 map_groups(const Bodies&... bodies) const {
    i64 index = 0;
    for (; index + 2 * PAIRS * LANES <= length; index += 2 * PAIRS * LANES) {
      const auto at = [&](int way) __attribute__((always_inline)) { return results_at(Pieces{}, {index + way * LANES, LANES}, bodies...); };
      const Results a = at(0), b = at(1);
      if constexpr (PAIRS == 2) {
        const Results c = at(2), d = at(3);
        store_all(Streams{}, a, b), store_all(Streams{}, c, d);
        prefetch(Streams{}, {index, LANES});
      } else {
        store_all(Streams{}, a, b);
      }
    }
    return index;
  }

  static constexpr int PAIRS = OK_LONG_SWEEPS ? 2 : 1;
  static constexpr int FIRST = SWEEP[sweep].first_stream, COUNT = SWEEP[sweep].streams;
  using Streams = StreamsOf<sweep>;
  using Pieces = PiecesOf<sweep>;
  using AllLanes = Counted<LANES>::Type;

  // One vector's worth of the sweep.
  struct Stretch {
    i64 index;
    int count;
  };

  struct Results {
    Stretch here;
    F values[COUNT + 1];
  };

  const Cursor& row;
  const i64 length;
  i64 offsets[COUNT + 1], steps[COUNT + 1];

  template <int... streams>
  OK_METHOD void aim(Places<streams...>) {
    (aim_stream<streams>(), ...);
  }

  template <int stream>
  OK_METHOD void aim_stream() {
    if constexpr (STREAM[stream].slot != COVERS) {
      offsets[stream - FIRST] = row.numbers[OFFSET_AT<stream>], steps[stream - FIRST] = step_of<stream>(row.numbers);
    }
  }

  OK_METHOD Stretch rest(i64 index) const { return {index, length - index < LANES ? int(length - index) : LANES}; }

  // A bounded stream's first lane or its end, as one of this vector's.
  template <int stream>
  OK_METHOD int bound(int which, Stretch here) const {
    const i64 lane = row.numbers[BOUNDS_AT<stream> + which] - here.index;
    return lane < 0 ? 0 : lane < LANES ? int(lane) : LANES;
  }

  // An odd stream is reached from its even one, so that the compiler sees that they share their loads.
  template <int stream>
  OK_METHOD auto* address(Stretch here) const {
    constexpr Spacing spacing = STREAM[stream].spacing;
    const i64 step = spacing >= STRIDED ? steps[stream - FIRST] : step_of<stream>(row.numbers);
    return row.address<STREAM[stream].slot>(offsets[stream - FIRST - (spacing == ODD)] + here.index * step);
  }

  // The processor does not foresee several streams within one page, so each fetches its part of the next row.
  template <int... streams>
  OK_METHOD void prefetch(Places<streams...>, Stretch here) const {
    (prefetch_stream<streams>(here), ...);
  }

  template <int stream>
  OK_METHOD void prefetch_stream(Stretch here) const {
    constexpr int slot = STREAM[stream].slot;
    if constexpr (slot >= 0 && slot < OK_READS && STREAM[stream].spacing == DENSE) {
      for (unsigned byte = 0; MODE<slot> == VECTOR && byte < 4 * LANES * sizeof(Element<slot>); byte += 64) {
        __builtin_prefetch((const char*)address<stream>(here) + row.step[slot] + byte, 0, 2);
      }
    }
  }

  template <int stream>
  OK_METHOD F load(Stretch here) const {
    constexpr Spacing spacing = STREAM[stream].spacing;
    constexpr int slot = STREAM[stream].slot;
    const auto* from = address<stream>(here);
    if constexpr (MODE<slot> == SPLAT) {
      return row.splat[slot];
    } else if constexpr (spacing == FIXED) {
      return load_one(from);
    } else if constexpr (spacing == DENSE) {
      return load_some(from, here.count);
    } else if constexpr (spacing == BOUNDED) {
      return load_between(from, steps[stream - FIRST], bound<stream>(0, here), bound<stream>(1, here));
    } else if constexpr (spacing == STRIDED) {
      Element<slot> elements[LANES] = {};
      for (int lane = 0; lane < here.count; lane++) {
        __builtin_memcpy(elements + lane, from + lane * steps[stream - FIRST], sizeof *elements);
      }
      return ok::load(elements);
    } else {
      return every_second<spacing == ODD>(from, here.count, AllLanes{});
    }
  }

  template <int first, class T, int... lanes>
  OK_FN F every_second(const T* from, int count, Places<lanes...>) {
    const F low = load_some(from, 2 * count < LANES ? 2 * count : LANES);
    const F high = 2 * count > LANES ? load_some(from + LANES, 2 * count - LANES) : num(0);
    return OK_SHUFFLE(Bits, low, high, 2 * lanes + first...);
  }

#if !OK_DOUBLE
  // A pair fills a float's bits, and each of the two needs only to be its upper half.
  template <int first>
  OK_FN F every_second(const bf16* from, int count, AllLanes) {
    const Bits pairs = to_bits(load_some((const float*)from, count));
    return from_bits(first ? pairs & 0xffff0000 : pairs << 16);
  }
#endif

  template <int first, int... lanes>
  OK_FN F interleaved(F even, F odd, Places<lanes...>) {
    return OK_SHUFFLE(Bits, even, odd, first + lanes / 2 + lanes % 2 * LANES...);
  }

  template <int stream>
  OK_METHOD F result(const Results& results) const {
    const bool adds = MODE<STREAM[stream].slot> == ADD && !row.first;
    return adds ? load<stream>(results.here) + results.values[stream - FIRST] : results.values[stream - FIRST];
  }

  template <int... streams, class... Several>
  OK_METHOD void store_all(Places<streams...>, const Several&... results) const {
    (store_stream<streams>(results...), ...);
  }

  // `collect` has stored the whole numbers, and an odd stream goes with its even one.
  template <int stream, class... Several>
  OK_METHOD void store_stream(const Several&... results) const {
    constexpr int slot = STREAM[stream].slot;
    if constexpr (slot >= OK_READS && STREAM[stream].spacing != ODD) {
      if constexpr (!IS_WHOLE<Element<slot>>) store<stream>(results...);
    }
  }

  template <int stream>
  OK_METHOD void store(const Results& first, const Results& second) const {
    const bool streaming = MODE<STREAM[stream].slot> == VECTOR && row.stream;
    if constexpr (STREAM[stream].spacing == DENSE) {
      store_pair(address<stream>(first.here), result<stream>(first), result<stream>(second), streaming);
    } else if constexpr (STREAM[stream].spacing == EVEN) {
      store_pairs<stream>(first, streaming), store_pairs<stream>(second, streaming);
    } else {
      store<stream>(first), store<stream>(second);
    }
  }

  template <int stream>
  OK_METHOD void store_pairs(const Results& results, bool streaming) const {
    const F even = result<stream>(results), odd = result<stream + 1>(results);
    const F low = interleaved<0>(even, odd, AllLanes{}), high = interleaved<LANES / 2>(even, odd, AllLanes{});
    auto* to = address<stream>(results.here);
    const int count = 2 * results.here.count;
    if (count == 2 * LANES) return store_pair(to, low, high, streaming);
    store_some(to, low, count < LANES ? count : LANES);
    if (count > LANES) store_some(to + LANES, high, count - LANES);
  }

  template <int stream>
  OK_METHOD void store(const Results& results) const {
    auto* to = address<stream>(results.here);
    if constexpr (STREAM[stream].spacing == EVEN) {
      store_pairs<stream>(results, false);
    } else if constexpr (STREAM[stream].spacing == STRIDED) {
      Element<STREAM[stream].slot> elements[LANES];
      ok::store(elements, result<stream>(results));
      for (int lane = 0; lane < results.here.count; lane++) write(to + lane * steps[stream - FIRST], elements[lane]);
    } else {
      store_some(to, result<stream>(results), results.here.count);
    }
  }

  template <int piece, int access>
  OK_METHOD void fill(Part& at, Stretch here) const {
    constexpr int stream = PIECE[piece].streams[access] - 1;
    if constexpr (stream >= 0) {
      constexpr int slot = STREAM[stream].slot;
      if constexpr (slot == COVERS && STREAM[stream].spacing == BOUNDED) {
        at.is_covered[access] = first_lanes(bound<stream>(1, here)) & !first_lanes(bound<stream>(0, here));
      } else if constexpr (slot == COVERS) {
        at.is_covered[access] = truth(true);
      }
      if constexpr (slot == POSITION) at.wholes[access] = exact_range(offsets[stream - FIRST] + here.index * steps[stream - FIRST], steps[stream - FIRST]);
      if constexpr (slot >= 0 && slot < OK_READS) at.values[access] = load<stream>(here);
    }
  }

  template <int piece, int access>
  OK_METHOD void collect(const Part& at, Results& results) const {
    constexpr int stream = PIECE[piece].streams[access] - 1;
    if constexpr (stream >= 0) {
      constexpr int slot = STREAM[stream].slot;
      if constexpr (slot >= OK_READS) {
        results.values[stream - FIRST] = at.values[access];
        if constexpr (IS_WHOLE<Element<slot>>) {
          auto* to = row.address<slot>(offsets[stream - FIRST] + results.here.index * steps[stream - FIRST]);
          exact_store(to, at.wholes[access], results.here.count, steps[stream - FIRST]);
        }
      }
    }
  }

  template <class Totals, int... pieces, class Body>
  OK_METHOD auto terms_at(Places<pieces...>, Stretch here, const Body& body) const {
    auto sum = Totals::identity();
    bool is_first = true;
    (add_piece<pieces, Totals>(AccessesOf<pieces>{}, here, sum, is_first, body), ...);
    return sum;
  }

  template <int piece, class Totals, int... accesses, class Body>
  OK_METHOD void add_piece(Places<accesses...>, Stretch here, typename Totals::Values& sum, bool& is_first, const Body& body) const {
    Part at = {};
    (fill<piece, accesses>(at, here), ...);
    const auto term = call(body, at);
    sum = is_first ? term : Totals::join(sum, term), is_first = false;
  }

  template <int... pieces, class... Bodies>
  OK_METHOD Results results_at(Places<pieces...>, Stretch here, const Bodies&... bodies) const {
    Results results;
    results.here = here;
    (map_piece<pieces>(AccessesOf<pieces>{}, results, bodies...), ...);
    return results;
  }

  template <int piece, int... accesses, class... Bodies>
  OK_METHOD void map_piece(Places<accesses...>, Results& results, const Bodies&... bodies) const {
    Part at = {};
    (fill<piece, accesses>(at, results.here), ...);
    call(nth<PIECE[piece].pass - SWEEP[sweep].stage>(bodies...), at);
    (collect<piece, accesses>(at, results), ...);
  }
};

constexpr bool has_sweeps(int stage) {
  for (int sweep = 0; sweep < SWEEPS; sweep++) {
    if (SWEEP[sweep].stage == stage) return true;
  }
  return false;
}

// Runs `action` on each sweep of a stage.
template <int stage, int sweep = 0, class Action>
OK_FN __attribute__((flatten)) void each_sweep(const Cursor& row, const Action& action) {
  if constexpr (sweep < SWEEPS) {
    if constexpr (SWEEP[sweep].stage == stage) action(Sweep<sweep>(row));
    each_sweep<stage, sweep + 1>(row, action);
  }
}

}  // namespace ok::detail
