// The loops of every CPU kernel. A generated `run(Row&)` says what happens to one row, and the macros of
// operands.h say for which operands.
#pragma once

#define OK_METHOD inline __attribute__((always_inline))
#define OK_LOOP OK_METHOD __attribute__((flatten))  // clang's flatten reaches only the calls in this very function
#define OK_KERNEL static inline __attribute__((always_inline, flatten)) void

#include "cpu/storage.h"
#include "cpu/tile.h"
#include "maths.h"

#ifdef OK_OPERANDS

#include "cpu/results.h"
#include "cpu/row_values.h"
#ifdef OK_SWEEPS
#include "cpu/gather.h"
#include "cpu/sweeps.h"
#endif

namespace ok {
namespace detail {

template <int columns>
static Tables<columns, OK_PARAMS> tables;

}  // namespace detail

class Row : public RowValues {
 public:
  using RowValues::RowValues;

#ifdef OK_SWEEPS
  template <int index>
  OK_METHOD F size() const {
    return num(cursor.numbers[detail::SIZE_AT<index>]);
  }

  template <int index>
  OK_METHOD Exact exact_size() const {
    return exact_num(cursor.numbers[detail::SIZE_AT<index>]);
  }

  template <int slot>
  OK_METHOD auto elements() const {
    if constexpr (detail::MODE<slot> == VECTOR) {
      return (const detail::Element<slot>*)cursor.data[slot];
    } else {
      return Repeated{load<slot>(), exact_load<slot>()};
    }
  }

  // Adds up `count` terms in their order, in a row of that length in scratch memory.
  template <class Body>
  OK_LOOP const double* scatter(Exact count, Exact length, Body body) {
    double* const sums = scattered;
    scattered += detail::scatter(sums, count, length, body);
    return sums;
  }

  template <int pass, class... Reducers, class Body>
  OK_LOOP Terms<sizeof...(Reducers)> reduce_part(Body body) {
    using Totals = detail::Accumulators<typename Counted<sizeof...(Reducers)>::Type, Reducers...>;
    Totals totals;
    auto block = Totals::identity();
    if constexpr (!detail::has_sweeps(pass)) return block;
    i64 blocks = 0;
    detail::each_sweep<pass>(cursor, [&](auto&& sweep) __attribute__((always_inline)) { sweep.reduce(totals, block, blocks, body); });
    if (blocks > 1) totals.absorb(block), block = totals.by_lane();
    return Totals::by_row(block);
  }

  template <int first_pass, class... Bodies>
  OK_LOOP void map_parts(Bodies... bodies) {
    detail::each_sweep<first_pass>(cursor, [&](auto&& sweep) __attribute__((always_inline)) { sweep.map(bodies...); });
  }
#endif

  // A pass that reduces the terms which `body` gives for each element.
  template <class... Reducers, class Body>
  OK_LOOP Terms<sizeof...(Reducers)> reduce(Body body) {
    using namespace detail;
    using Totals = Accumulators<typename Counted<sizeof...(Reducers)>::Type, Reducers...>;
    auto block = Totals::identity();
    if constexpr (INTERLEAVED) {
      block = reduce_interleaved<Totals>(body);
    } else if constexpr (ACROSS) {
      block = reduce_runs<Totals>(body);
    } else {
      F found[sizeof...(Reducers) * LANES];
      for (int row = 0; row < cursor.rows; row++) {
        seek_row(row, AllPlaces{});
        if constexpr (HAS_SEGMENTS) block = reduce_segments<Totals>(body);
        if constexpr (!HAS_SEGMENTS) block = reduce_runs<Totals>(body);
        Totals::put(found + row, LANES, block);
      }
      block = cursor.rows == 1 ? Totals::by_row(block) : Totals::by_rows(found, LANES, cursor.rows);
    }
    passes++;
    return block;
  }

  // The last pass, in which `body` stores the results that are as wide as the row.
  template <class Body>
  OK_METHOD void map(Body body) {
    using namespace detail;
    if constexpr (INTERLEAVED) return map_interleaved(body);
    if (!is_due()) return;
    for (int row = 0; row < (BUNDLED ? cursor.rows : 1); row++) {
      if constexpr (BUNDLED) seek_row(row, AllPlaces{});
      for (i64 run = 0; run < runs(); run++) {
        seek_run(run, AllPlaces{});
        RowResults results;
        map_rest(body, results, map_groups(body, results, 0, cursor.length), cursor.length);
        results.finish(cursor);
      }
    }
  }

  // A map in which `columns` values depend only on the params and on the operand at `slot`.
  template <int slot, int columns, class Body>
  OK_LOOP void map_with_table(Body body) {
    using namespace detail;
    if constexpr (RUN_AXES > 0) return map(body);
    RowResults results;
    const Real* table = nullptr;
    if constexpr (!ACROSS && !OK_DOUBLE && MODE<slot> == VECTOR && sizeof(Element<slot>) == 2) {
      if (is_large) table = tables<columns>.find(params, [&](Real* entries) { fill<slot, columns>(body, entries); });
    }
    const auto looking_up = [&](At& at) __attribute__((flatten)) {
      at.columns = columns, at.table = table, at.patterns = (const Pattern*)cursor.address<slot>(at.index);
      body(at);
    };
    const i64 end = cursor.length;
    map_rest(body, results, table ? map_groups(looking_up, results, 0, end) : map_groups(body, results, 0, end), end);
    results.finish(cursor);
  }

 private:
  OK_METHOD i64 runs() const { return detail::RUN_AXES ? cursor.runs : 1; }

  template <class Totals, class Body>
  OK_LOOP auto reduce_runs(Body& body) {
    using namespace detail;
    Totals totals;
    auto block = Totals::identity();
    for (i64 run = 0; run < runs(); run++) {
      seek_run(run, AllPlaces{});
      block = reduce_span(body, totals, 0, cursor.length);
      if (RUN_AXES || cursor.length > BLOCK) totals.absorb(block), block = totals.by_lane();
    }
    return block;
  }

  // Interleaved runs fill several vectors at each position. To read memory nearly in order, a pass takes all of
  // them through one block of positions before the next, and keeps the `State` of each in scratch memory.
  template <class State, class Step>
  OK_LOOP State* interleave(Step step) {
    using namespace detail;
    State* const states = (State*)scratch;
    for (i64 start = 0; start < cursor.length; start += BLOCK) {
      for (i64 vector = 0; vector < vectors(); vector++) {
        seek_vector(vector, AllPlaces{});
        State state = start ? states[vector] : State{};
        step(state, start, start + BLOCK < cursor.length ? start + BLOCK : cursor.length);
        states[vector] = state;
      }
    }
    return states;
  }

  template <class Totals, class Body>
  OK_LOOP auto reduce_interleaved(Body& body) {
    Totals* const totals = interleave<Totals>([&](Totals& own, i64 start, i64 end) __attribute__((always_inline)) {
      own.absorb(reduce_span(body, own, start, end));
    });
    F* const found = (F*)(totals + vectors());
    for (i64 vector = 0; vector < vectors(); vector++) Totals::put(found + vector, vectors(), totals[vector].by_lane());
    return Totals::by_rows(found, vectors(), cursor.runs, cursor.rows);
  }

  template <class Body>
  OK_LOOP void map_interleaved(Body& body) {
    interleave<detail::RowResults>([&](detail::RowResults& results, i64 start, i64 end) __attribute__((always_inline)) {
      map_rest(body, results, map_groups(body, results, start, end), end);
      if (end == cursor.length) results.finish(cursor);
    });
  }

  // A long row is reduced segment by segment, whether one tile has them all or each has a tile of its own.
  template <class Totals, class Body>
  OK_LOOP auto reduce_segments(Body& body) {
    using namespace detail;
    auto block = Totals::identity();
    const bool is_long = __builtin_expect(cursor.row_width > SEGMENT, false);
    const auto segment = [&](i64 position) __attribute__((always_inline)) {
      return (decltype(block)*)(scratch + OK_KEEPS * cursor.kept_pitch + (position / SEGMENT * OK_PASSES + passes) * OK_TERMS);
    };
    for (i64 start = 0; is_due();) {
      Totals totals;
      const i64 end = start + SEGMENT < cursor.length ? start + SEGMENT : cursor.length;
      block = reduce_span(body, totals, start, end);
      if (cursor.row_width > BLOCK) totals.absorb(block), block = totals.by_lane();
      if (!is_long) return block;
      *segment(cursor.run_start + start) = block;
      if ((start = end) == cursor.length) break;
    }
    if (only_pass >= 0 && only_pass <= passes) return block;  // nothing in this tile reads it
    Totals totals;
#pragma GCC unroll 1
    for (i64 start = 0; start < cursor.row_width; start += SEGMENT) totals.absorb(*segment(start));
    return totals.by_lane();
  }

  // Gives the terms that `totals` has not yet absorbed.
  template <class Body, class Totals>
  OK_LOOP auto reduce_span(Body& body, Totals& totals, i64 index, const i64 length) {
    using namespace detail;
    auto block = Totals::identity();
    for (; has_groups(); totals.absorb(block), block = Totals::identity()) {
      for (const i64 end = index + BLOCK < length ? index + BLOCK : length; index + WAYS * STRIDE <= end; index += WAYS * STRIDE) {
        At a = full(index, 0), b = full(index, 1), c = full(index, 2), d = full(index, 3);
        const auto ta = call(body, a), tb = call(body, b), tc = call(body, c), td = call(body, d);
        block = Totals::join(block, Totals::join(Totals::join(ta, tb), Totals::join(tc, td)));
        put_aside(a), put_aside(b), put_aside(c), put_aside(d);
        prefetch(index, AllPlaces{});
      }
      if (index + WAYS * STRIDE > length) break;
    }
#pragma GCC unroll 1
    for (; index < length; index += STRIDE) {
      At at = rest(index);
      const auto term = call(body, at);
      block = Totals::join(block, ACROSS ? term : Totals::only(first_lanes(at.count), term));
      put_aside(at);
    }
    return block;
  }

  // Gives the position at which the whole groups of vectors end.
  template <class Body>
  OK_LOOP i64 map_groups(Body& body, detail::RowResults& results, i64 index, const i64 end) {
    using namespace detail;
    for (; has_groups() && index + WAYS * STRIDE <= end; index += WAYS * STRIDE) {
      At a = full(index, 0), b = full(index, 1), c = full(index, 2), d = full(index, 3);
      call(body, a), call(body, b), call(body, c), call(body, d);
      results.put(a, b, c, d);
      prefetch(index, AllPlaces{});
    }
    return index;
  }

  template <class Body>
  OK_LOOP void map_rest(Body& body, detail::RowResults& results, i64 index, const i64 end) {
    using namespace detail;
#pragma GCC unroll 1
    for (; index < end; index += STRIDE) {
      At at = rest(index);
      call(body, at);
      results.put(at);
    }
  }

  template <int slot, int columns, class Body>
  OK_LOOP void fill(Body& body, Real* entries) const {
    using namespace detail;
#pragma GCC unroll 1
    for (int first = 0; first < PATTERNS; first += LANES) {
      const auto patterns = counting<Vector<u16>>() + u16(first);
      At at = full(0, 0);
      at.filling = true, at.key = ok::load((const Element<slot>*)&patterns);
      call(body, at);
      for (int nth = 0; nth < columns; nth++) {
        for (int lane = 0; lane < LANES; lane++) entries[(first + lane) * columns + nth] = at.found[nth][lane];
      }
    }
  }

  // A last vector of interleaved runs with lanes to spare goes a position at a time, so the others need no mask.
  OK_METHOD bool has_groups() const { return !detail::INTERLEAVED || cursor.lanes == LANES; }

  OK_METHOD At full(i64 index, int way) const {
    return At(cursor, index, way, detail::ACROSS && !detail::INTERLEAVED ? cursor.lanes : LANES);
  }

  OK_METHOD At rest(i64 index) const {
    const i64 left = cursor.length - index;
    return At(cursor, index, 0, detail::ACROSS ? cursor.lanes : left < LANES ? int(left) : LANES);
  }

  OK_METHOD void put_aside(const At& at) const {
    if (at.keeping[0]) *cursor.kept(0, at.index) = at.kept[0];
    if (at.keeping[1]) *cursor.kept(1, at.index) = at.kept[1];
  }

  // Only a row's first pass reads memory. So that it is never idle, each pass fetches a part of the next bundle,
  // unless that would push this one out of the cache. A single pass fetches just ahead of itself, unless it has
  // one stream, which the processor foresees.
  template <int... places>
  OK_METHOD void prefetch(i64 index, Places<places...>) const {
    if (!detail::ACROSS && (OK_PASSES > 1 || OK_READS > 1)) (prefetch_operand<places>(index), ...);
  }

  template <int slot>
  OK_METHOD void prefetch_operand(i64 index) const {
    using namespace detail;
    if constexpr (slot < OK_READS && MODE<slot> == VECTOR && HAS_MEMORY<Element<slot>>) {
      constexpr u64 size = sizeof(Element<slot>), parts = OK_PASSES + !OK_PASSES, bytes = WAYS * LANES * size / parts;
      const u64 moves = parts == 1 || cursor.row_width <= 2 * SEGMENT;  // a factor costs less here than a branch
      const u64 next = parts > 1 ? cursor.step[slot] * (BUNDLED ? cursor.rows : 1) : 1024;
      const char* const start = cursor.data[slot] + moves * (next + passes * cursor.length * size / parts);
      const char* const ahead = start + u64(index) / (WAYS * LANES) * (moves * bytes);
#pragma GCC unroll 8
      for (unsigned byte = 0; byte < bytes; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
    }
  }
};

OK_KERNEL run(Row& row);

}  // namespace ok

extern "C" __attribute__((visibility("default"), flatten)) int opkiln_kernel(const ok::Tile* shared) {
  const ok::Tile tile = *shared;
  ok::Row row(tile);
  for (long long index = 0; index < tile.rows; index += row.rows_at_once) {
    row.seek(tile, index, ok::detail::AllPlaces{});
    ok::run(row);
  }
  if (tile.stream) ok::stream_fence();
  return row.bad;
}

#if OK_UPDATE
#include "updates.h"
#endif

#endif
