// What a kernel sees between its passes: params and per-row values. It also knows where the current rows are.
//
// Across and in a bundle, a per-row value has a lane for each row. Otherwise its lanes are alike.
#pragma once

#include "cpu/operands.h"
#include "cpu/tile.h"

namespace ok {
namespace detail {

// A small call would find its table out of the cache, and would not repay filling it.
constexpr int LEAST_TILE_FOR_TABLE = 4096;

// One element of each row of a bundle. With a step of 0 the value may be no row's own, so it fills every lane.
template <class T>
struct Column {
  T elements[LANES] = {};

  Column() = default;
  OK_METHOD Column(const char* from, i64 step, int rows) {
#pragma GCC unroll 1
    for (int row = 0; row < (step ? rows : LANES); row++) __builtin_memcpy(elements + row, from + row * step, sizeof(T));
  }

  OK_METHOD void put(char* to, i64 step, int rows) const {
#pragma GCC unroll 1
    for (int row = 0; row < rows; row++) __builtin_memcpy(to + row * step, elements + row, sizeof(T));
  }
};

template <class T>
OK_CALLED __attribute__((pure)) F load_rows(const char* from, i64 step, int rows) {
  if (!step) return load_one((const T*)from);
  return step == sizeof(T) ? load_some((const T*)from, rows) : load(Column<T>(from, step, rows).elements);
}

template <class T>
OK_CALLED void store_rows(char* to, i64 step, int rows, F values) {
  if (step == sizeof(T)) return store_some((T*)to, values, rows);
  Column<T> column;
  store(column.elements, values);
  column.put(to, step, rows);
}

}  // namespace detail

class RowValues {
 public:
  int rows_at_once, bad = -1;

  OK_METHOD explicit RowValues(const Tile& tile) {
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
    const i64 fitting = BUNDLED && cursor.kept_pitch ? BUNDLE / LANES / cursor.kept_pitch : 0;
    rows_at_once = ACROSS || fitting > LANES ? LANES : fitting ? int(fitting) : 1;
  }

  // Moves to the rows of the tile that start at `row`.
  template <int... places>
  OK_METHOD void seek(const Tile& tile, i64 row, Places<places...>) {
    cursor.first = is_first = row == 0;
    cursor.lanes = cursor.rows = tile.rows - row < rows_at_once ? int(tile.rows - row) : rows_at_once;
    passes = 0, scattered = (double*)scratch;
    (seek_operand<places>(tile, row), ...);
    if (detail::HAS_SEGMENTS && only_pass >= 0) {
      scratch = (F*)(tile.data[detail::OPERANDS] + row * tile.step[detail::OPERANDS]);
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
  OK_METHOD F load() const {
    using namespace detail;
    if constexpr (MODE<slot> == ABSENT) {
      return num(0);
    } else if constexpr (BUNDLED) {
      return load_rows<Element<slot>>(cursor.row_data[slot], cursor.step[slot], cursor.rows);
    } else {
      return cursor.splat[slot];
    }
  }

  template <int slot>
  OK_METHOD Exact exact_load() const {
    using namespace detail;
    if constexpr (MODE<slot> == ABSENT) {
      return exact_num(0);
    } else if constexpr (BUNDLED) {
      return ok::exact_load(Column<Element<slot>>(cursor.row_data[slot], cursor.step[slot], cursor.rows).elements, LANES);
    } else if constexpr (MODE<slot> == VECTOR && ACROSS) {
      return ok::exact_load(first<slot>(), cursor.rows);
    } else {
      return exact_num(exact_element(first<slot>()));
    }
  }

  // The seed's halves are the operand at `slot` and the next.
  template <int slot>
  OK_METHOD Key key() const {
    return {u32(detail::exact_element(first<slot>())), u32(detail::exact_element(first<slot + 1>()))};
  }

  template <int slot>
  OK_METHOD B given() const {
    return truth(detail::MODE<slot> != ABSENT);
  }

  template <int slot>
  OK_METHOD B in_row() const {
    using namespace detail;
    if constexpr (ACROSS) return (load<slot>() >= num(0)) & (load<slot>() < width());
    if constexpr (BUNDLED) return (exact_load<slot>() > exact_num(-1)) & (exact_load<slot>() < exact_width());
    return truth(u64(read<Element<slot>, 1>(first<slot>())[0]) < u64(cursor.width()));
  }

  template <int slot>
  OK_METHOD void require(B holds) {
    if (ends_row() && any(!holds & first_lanes(cursor.rows))) bad = slot;
  }

  template <int slot>
  OK_METHOD void store(F value) const {
    using namespace detail;
    if (!ends_row()) return;
    if constexpr (MODE<slot> == VECTOR) store_some(first<slot>(), value, cursor.rows);
    if constexpr (MODE<slot> == SPLAT && !BUNDLED) store_one(first<slot>(), value);
    if constexpr (MODE<slot> == SPLAT && BUNDLED) store_rows<Element<slot>>(cursor.row_data[slot], cursor.step[slot], cursor.rows, value);
  }

  template <int slot>
  OK_METHOD void store(Exact value) const {
    using namespace detail;
    if (!ends_row()) return;
    if constexpr (MODE<slot> != ABSENT) {
      Column<Element<slot>> column;
      exact_store(column.elements, value, cursor.rows);
      column.put(cursor.row_data[slot], ACROSS ? sizeof(Element<slot>) : cursor.step[slot], cursor.rows);
    }
  }

 protected:
  detail::Cursor cursor;
  Real params[OK_PARAMS + 1];
  const double* exact_params;
  F* scratch;
  double* scattered;  // where the next scatter goes
  int passes, only_pass;
  bool is_large;

  // Whether this tile runs the next pass, and whether it stores the per-row results that follow the last.
  OK_METHOD bool is_due() const { return !detail::HAS_SEGMENTS || only_pass < 0 || only_pass == passes; }
  OK_METHOD bool ends_row() const { return is_due() && !(detail::HAS_SEGMENTS && cursor.run_start); }

  // Moves to one row of the bundle.
  template <int... places>
  OK_METHOD void seek_row(int row, Places<places...>) {
    using namespace detail;
    cursor.first = is_first && row == 0;
    cursor.owners = Bits{} + Word(row);
    row_scratch = scratch + row * OK_KEEPS * cursor.kept_pitch;
    cursor.scratch = row_scratch + (HAS_SEGMENTS ? u64(cursor.run_start) / LANES : 0);
    current = row;
    (move_operand<places>(row * cursor.step[places]), ...);
  }

  template <int... places>
  OK_METHOD void seek_run(i64 run, Places<places...>) {
    using namespace detail;
    if constexpr (RUN_AXES > 0) {
      cursor.run_start = run * cursor.length;
      cursor.scratch = row_scratch + run * ((cursor.length + STRIDE - 1) / STRIDE);
      i64 index[RUN_AXES + 1];
      for (int axis = RUN_AXES - 1; axis > 0; run /= cursor.numbers[axis--]) index[axis] = run % cursor.numbers[axis];
      index[0] = run;
      (move_operand<places>(run_offset<places>(index)), ...);
    }
  }

  // How many vectors the interleaved runs of the current rows fill.
  OK_METHOD i64 vectors() const { return (cursor.rows * cursor.runs + LANES - 1) / LANES; }

  template <int... places>
  OK_METHOD void seek_vector(i64 vector, Places<places...>) {
    using namespace detail;
    const i64 run = vector * LANES, left = cursor.rows * cursor.runs - run;
    cursor.lanes = left < LANES ? int(left) : LANES;
    const F runs = num(run) + lane_numbers(), rows = floor((runs + num(0.5)) * num(1.0 / cursor.runs));
    cursor.owners = to_bits(rows + num(WHOLE)), cursor.lane_runs = runs - rows * num(cursor.runs);
    (seek_operand_runs<places>(run), ...);
  }

 private:
  F* row_scratch = nullptr;
  int current = 0;  // the row of the bundle
  bool is_first;    // the bundle starts the tile

  template <int slot>
  OK_METHOD detail::Element<slot>* first() const {
    return (detail::Element<slot>*)cursor.row_data[slot];
  }

  template <int slot>
  OK_METHOD void seek_operand(const Tile& tile, i64 row) {
    using namespace detail;
    constexpr Mode mode = MODE<slot>;
    cursor.step[slot] = 0, cursor.row_data[slot] = nullptr;
    if constexpr (mode != ABSENT) {
      cursor.step[slot] = tile.step[slot];
      const i64 item = HAS_MEMORY<Element<slot>> ? (mode == VECTOR) * sizeof(Element<slot>) : cursor.numbering_step;
      cursor.row_data[slot] = tile.data[slot] + row * (ACROSS ? item : tile.step[slot]);
      move_operand<slot>(0);
      if constexpr (slot < OK_READS && mode == VECTOR && ACROSS) cursor.splat[slot] = load_some(first<slot>(), cursor.rows);
    }
  }

  // The load, like that of `seek_operand`, is dead code unless the kernel reads the operand as one value.
  template <int slot>
  OK_METHOD void move_operand(i64 offset) {
    cursor.data[slot] = cursor.row_data[slot] + offset;
    if constexpr (slot < OK_READS && detail::MODE<slot> == SPLAT) cursor.splat[slot] = load_one(cursor.address<slot>(0));
  }

  template <int slot>
  OK_METHOD void seek_operand_runs(i64 run) {
    const i64 step = cursor.numbers[slot + 1];
    move_operand<slot>(run * step);
    if constexpr (slot < OK_READS && detail::MODE<slot> == SPLAT && detail::HAS_MEMORY<detail::Element<slot>>) {
      if (step) cursor.splat[slot] = detail::load_some(cursor.address<slot>(0), cursor.lanes);
    }
  }

  template <int slot>
  OK_METHOD i64 run_offset(const i64* index) const {
    using namespace detail;
    i64 offset = current * cursor.step[slot];
    for (int axis = 0; axis < RUN_AXES; axis++) offset += index[axis] * cursor.numbers[RUN_AXES * (slot + 1) + axis];
    return offset;
  }
};

}  // namespace ok
