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
#ifdef OK_SWEEPS
#include "cpu/gather.h"
#include "cpu/sweeps.h"
#endif

namespace ok {
namespace detail {

// A small call would find its table out of the cache, and would not repay filling it.
constexpr int LEAST_TILE_FOR_TABLE = 4096;

template <int columns>
static Tables<columns, OK_PARAMS> tables;

}  // namespace detail

class Row {
 public:
  OK_METHOD explicit Row(const Tile& tile) {
    using namespace detail;
    for (int slot = 0; slot < OK_PARAMS; slot++) params[slot] = Real(tile.params[slot]);
    exact_params = tile.params;
    cursor.scratch = scratch = (F*)tile.scratch;
    cursor.run_start = HAS_SEGMENTS ? tile.column : 0, cursor.row_width = tile.row_width;
    only_pass = tile.only_pass;
    cursor.numbering_step = tile.numbers[0], cursor.numbers = tile.numbers + 1;
    cursor.runs = 1;
    for (int axis = 0; axis < RUN_AXES; axis++) cursor.runs *= cursor.numbers[axis];
    cursor.length = tile.width;
    cursor.kept_pitch = cursor.runs * ((tile.row_width + STRIDE - 1) / STRIDE);
    cursor.stream = tile.stream;
    is_large = tile.rows * tile.width >= LEAST_TILE_FOR_TABLE;
  }

  // Moves to a row of the tile or, across, to the LANES rows that start there.
  template <int... places>
  OK_METHOD void seek(const Tile& tile, i64 row, Places<places...>) {
    cursor.first = row == 0;
    cursor.rows = tile.rows - row < LANES ? int(tile.rows - row) : LANES;
    passes = 0, scattered = (double*)scratch;
    (seek_operand<places>(tile, row), ...);
    if (detail::HAS_SEGMENTS && only_pass >= 0) {
      scratch = (F*)(tile.data[detail::OPERANDS] + row * tile.step[detail::OPERANDS]);
      cursor.scratch = scratch + u64(tile.column) / LANES;
    }
  }

  template <int slot>
  OK_METHOD F param() const {
    return num(params[slot]);
  }

  template <int slot>
  OK_METHOD Exact exact_param() const {
    return exact_num(exact_params[slot]);
  }

  OK_METHOD F width() const { return num(cursor.width()); }
  OK_METHOD Exact exact_width() const { return exact_num(cursor.width()); }

  template <int slot>
  OK_METHOD Exact exact_load() const {
    using namespace detail;
    if constexpr (MODE<slot> == ABSENT) return exact_num(0);
    if constexpr (MODE<slot> == VECTOR && ACROSS) return ok::exact_load(cursor.address<slot>(0), cursor.rows);
    return exact_num(exact_element(cursor.address<slot>(0)));
  }

  // The seed's halves are the operand at `slot` and the next.
  template <int slot>
  OK_METHOD Key key() const {
    return {u32(detail::exact_element(cursor.address<slot>(0))), u32(detail::exact_element(cursor.address<slot + 1>(0)))};
  }

  template <int slot>
  OK_METHOD F load() const {
    if constexpr (detail::MODE<slot> == ABSENT) {
      return num(0);
    } else {
      return cursor.splat[slot];
    }
  }

  template <int slot>
  OK_METHOD B given() const {
    return truth(detail::MODE<slot> != ABSENT);
  }

  template <int slot>
  OK_METHOD B in_row() const {
    if constexpr (detail::ACROSS) {
      return (load<slot>() >= num(0)) & (load<slot>() < width());
    } else {
      return truth(u64(detail::read<detail::Element<slot>, 1>(cursor.data[slot])[0]) < u64(cursor.width()));
    }
  }

  template <int slot>
  OK_METHOD void require(B holds) {
    if (ends_row() && any(detail::ACROSS ? !holds & first_lanes(cursor.rows) : !holds)) bad = slot;
  }

  template <int slot>
  OK_METHOD void store(F value) const {
    using namespace detail;
    if (!ends_row()) return;
    if constexpr (MODE<slot> == VECTOR) store_some(cursor.address<slot>(0), value, cursor.rows);
    if constexpr (MODE<slot> == SPLAT) store_one(cursor.address<slot>(0), value);
  }

  template <int slot>
  OK_METHOD void store(Exact value) const {
    constexpr Mode mode = detail::MODE<slot>;
    if (!ends_row()) return;
    if constexpr (mode != ABSENT) exact_store(cursor.address<slot>(0), value, mode == VECTOR ? cursor.rows : 1);
  }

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
    if constexpr (HAS_SEGMENTS) {
      block = reduce_segments<Totals>(body);
    } else {
      Totals totals;
      for (i64 run = 0; run < runs(); run++) {
        seek_run(run, AllPlaces{});
        block = reduce_span(body, totals, 0, cursor.length);
        if (RUN_AXES || cursor.length > BLOCK) totals.absorb(block), block = totals.by_lane();
      }
    }
    passes++;
    return ACROSS ? block : Totals::by_row(block);
  }

  // The last pass, in which `body` stores the results that are as wide as the row.
  template <class Body>
  OK_METHOD void map(Body body) {
    if (!is_due()) return;
    for (i64 run = 0; run < runs(); run++) {
      seek_run(run, detail::AllPlaces{});
      detail::RowResults results(cursor);
      map_rest(body, results, map_groups(body, results));
    }
  }

  // A map in which `columns` values depend only on the params and on the operand at `slot`.
  template <int slot, int columns, class Body>
  OK_LOOP void map_with_table(Body body) {
    using namespace detail;
    if constexpr (RUN_AXES > 0) return map(body);
    RowResults results(cursor);
    const Real* table = nullptr;
    if constexpr (!ACROSS && !OK_DOUBLE && MODE<slot> == VECTOR && sizeof(Element<slot>) == 2) {
      if (is_large) table = tables<columns>.find(params, [&](Real* entries) { fill<slot, columns>(body, entries); });
    }
    const auto looking_up = [&](At& at) __attribute__((flatten)) {
      at.columns = columns, at.table = table, at.patterns = (const Pattern*)cursor.address<slot>(at.index);
      body(at);
    };
    map_rest(body, results, table ? map_groups(looking_up, results) : map_groups(body, results));
  }

  int bad = -1;

 private:
  OK_METHOD i64 runs() const { return detail::RUN_AXES ? cursor.runs : 1; }

  // Whether this tile runs the next pass, and whether it stores the per-row results that follow the last.
  OK_METHOD bool is_due() const { return !detail::HAS_SEGMENTS || only_pass < 0 || only_pass == passes; }
  OK_METHOD bool ends_row() const { return is_due() && !(detail::HAS_SEGMENTS && cursor.run_start); }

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
    for (;; totals.absorb(block), block = Totals::identity()) {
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
  OK_LOOP i64 map_groups(Body& body, detail::RowResults& results) {
    using namespace detail;
    i64 index = 0;
    for (; index + WAYS * STRIDE <= cursor.length; index += WAYS * STRIDE) {
      At a = full(index, 0), b = full(index, 1), c = full(index, 2), d = full(index, 3);
      call(body, a), call(body, b), call(body, c), call(body, d);
      results.put(a, b, c, d);
      prefetch(index, AllPlaces{});
    }
    return index;
  }

  template <class Body>
  OK_LOOP void map_rest(Body& body, detail::RowResults& results, i64 index) {
    using namespace detail;
#pragma GCC unroll 1
    for (; index < cursor.length; index += STRIDE) {
      At at = rest(index);
      call(body, at);
      results.put(at);
    }
    results.finish();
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

  template <int slot>
  OK_METHOD void seek_operand(const Tile& tile, i64 row) {
    using namespace detail;
    constexpr Mode mode = MODE<slot>;
    if constexpr (mode != ABSENT) {
      cursor.step[slot] = tile.step[slot];
      const i64 item = HAS_MEMORY<Element<slot>> ? (mode == VECTOR) * sizeof(Element<slot>) : cursor.numbering_step;
      cursor.data[slot] = cursor.row_data[slot] = tile.data[slot] + row * (ACROSS ? item : tile.step[slot]);
      const auto* start = cursor.address<slot>(0);
      // Both loads are dead code unless the kernel reads the operand as one value for each row.
      if constexpr (slot < OK_READS && mode == SPLAT) cursor.splat[slot] = load_one(start);
      if constexpr (slot < OK_READS && mode == VECTOR && ACROSS) cursor.splat[slot] = load_some(start, cursor.rows);
    }
  }

  template <int... places>
  OK_METHOD void seek_run(i64 run, Places<places...>) {
    using namespace detail;
    if constexpr (RUN_AXES > 0) {
      cursor.run_start = run * cursor.length;
      cursor.scratch = scratch + run * ((cursor.length + STRIDE - 1) / STRIDE);
      i64 index[RUN_AXES + 1];
      for (int axis = RUN_AXES - 1; axis > 0; run /= cursor.numbers[axis--]) index[axis] = run % cursor.numbers[axis];
      index[0] = run;
      (seek_operand_run<places>(index), ...);
    }
  }

  template <int slot>
  OK_METHOD void seek_operand_run(const i64* index) {
    using namespace detail;
    if constexpr (MODE<slot> != ABSENT) {
      cursor.data[slot] = cursor.row_data[slot];
      for (int axis = 0; axis < RUN_AXES; axis++) cursor.data[slot] += index[axis] * cursor.numbers[RUN_AXES * (slot + 1) + axis];
      if constexpr (slot < OK_READS && MODE<slot> == SPLAT) cursor.splat[slot] = load_one(cursor.address<slot>(0));
    }
  }

  OK_METHOD At full(i64 index, int way) const {
    return At(cursor, index, way, detail::ACROSS ? cursor.rows : LANES);
  }

  OK_METHOD At rest(i64 index) const {
    const i64 left = cursor.length - index;
    return At(cursor, index, 0, detail::ACROSS ? cursor.rows : left < LANES ? int(left) : LANES);
  }

  OK_METHOD void put_aside(const At& at) const {
    if (at.keeping[0]) *cursor.kept(0, at.index) = at.kept[0];
    if (at.keeping[1]) *cursor.kept(1, at.index) = at.kept[1];
  }

  // Only a row's first pass reads memory. So that it is never idle, each pass fetches a part of the next row.
  // A single pass fetches just ahead of itself, unless it has one stream, which the processor foresees.
  template <int... places>
  OK_METHOD void prefetch(i64 index, Places<places...>) const {
    if (!detail::ACROSS && (OK_PASSES > 1 || OK_READS > 1)) (prefetch_operand<places>(index), ...);
  }

  template <int slot>
  OK_METHOD void prefetch_operand(i64 index) const {
    using namespace detail;
    if constexpr (slot < OK_READS && MODE<slot> == VECTOR && HAS_MEMORY<Element<slot>>) {
      constexpr u64 size = sizeof(Element<slot>), parts = OK_PASSES + !OK_PASSES;
      const u64 done = (passes * cursor.length + index) * size / parts;
      const char* ahead = cursor.data[slot] + (parts > 1 ? cursor.step[slot] : 1024) + done;
#pragma GCC unroll 8
      for (unsigned byte = 0; byte < WAYS * LANES * size / parts; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
    }
  }

  detail::Cursor cursor;
  Real params[OK_PARAMS + 1];
  const double* exact_params;
  F* scratch;
  double* scattered;  // where the next scatter goes
  int passes, only_pass;
  bool is_large;
};

OK_KERNEL run(Row& row);

}  // namespace ok

extern "C" __attribute__((visibility("default"), flatten)) int opkiln_kernel(const ok::Tile* shared) {
  const ok::Tile tile = *shared;
  ok::Row row(tile);
  for (long long index = 0; index < tile.rows; index += ok::detail::ACROSS ? ok::LANES : 1) {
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
