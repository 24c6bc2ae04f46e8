// What the body of a pass sees: one vector's worth of a row.
#pragma once

#include "cpu/operands.h"
#include "cpu/tables.h"

namespace ok {
namespace detail {
template <class>
class Results;
}

// Its stores wait until all the vectors in flight have been loaded.
class At {
 public:
  OK_METHOD At(const detail::Cursor& row, i64 group, int way, int count)
      : row(row), group(group), index(group + way * detail::STRIDE), count(count) {}

  template <int slot>
  OK_METHOD F load() const {
    using namespace detail;
    if (filling) return key;  // what goes into a table reads no other operand
    if constexpr (MODE<slot> == VECTOR) {
      if constexpr (INTERLEAVED) __builtin_prefetch(row.address<slot>(index + AHEAD<slot>));
      return load_some(row.address<slot>(index), count);
    } else if constexpr (MODE<slot> == SPLAT) {
      return ACROSS && !INTERLEAVED ? load_one(row.address<slot>(index)) : row.splat[slot];
    } else {
      return num(0);
    }
  }

  // A per-row value, in the lanes that hold its row's elements here.
  template <class Value>
  OK_METHOD Value spread(Value value) const {
    return detail::BUNDLED || detail::INTERLEAVED ? detail::permute(value, row.owners) : value;
  }

  // Rows that go across are short enough for floats to count them exactly.
  OK_METHOD F position() const {
    if constexpr (detail::INTERLEAVED) return fma(row.lane_runs, num(row.length), num(index));
    return detail::ACROSS ? num(index) : num(row.position(index)) + lane_numbers();
  }
  OK_METHOD Exact exact_position() const { return detail::ACROSS ? exact(position()) : exact_range(row.position(index), 1); }

  template <int slot>
  OK_METHOD Counter counter() const {
    using namespace detail;
    const u64 start = u64(row.data[slot]), way = (index - group) / STRIDE;
    if constexpr (MODE<slot> == VECTOR) return {start + group + way / 2 * 2 * LANES, 1, true, way % 2 == 1};
    return {start + index * (ACROSS ? row.step[slot] : row.numbering_step), row.numbering_step, false, false};
  }

  template <int slot>
  OK_METHOD B picked() const {
    if constexpr (detail::ACROSS) {
      return spread(row.splat[slot]) == position();
    } else {
      // Counted from the group's start, so that its vectors share the steps on the index.
      return lane_is(u64(detail::read<detail::Element<slot>, 1>(row.data[slot])[0]) - row.position(group), int(index - group));
    }
  }

  template <int slot>
  OK_METHOD void store(F value) {
    if constexpr (slot < detail::OPERANDS) results[slot] = value, stored[slot] = true;
  }

  template <int slot>
  OK_METHOD void store(Exact value) const {
    if constexpr (detail::MODE<slot> != ABSENT) {
      if (!filling) exact_store(row.address<slot>(index), value, count);
    }
  }

  template <int nth>
  OK_METHOD void keep(F value) {
    kept[nth] = value;
    keeping[nth] = !detail::INTERLEAVED;
  }

  // The argument computes it again, for interleaved runs, which would push it out of the cache. Otherwise it is
  // dead code.
  template <int nth>
  OK_METHOD F recall(F value) const {
    return detail::INTERLEAVED ? value : *row.kept(nth, index);
  }

  // Where there is a table, the argument is dead code.
  template <int nth>
  OK_METHOD F look_up(F value) {
    static_assert(nth < 2, "`fetch` knows entries of one value or two");
    if (filling) found[nth] = value;
    return columns ? detail::fetch<nth>(table, columns, patterns, Counted<LANES>::Type{}) : value;
  }

 private:
  friend class Row;
  template <class>
  friend class detail::Results;
  const detail::Cursor& row;
  i64 group, index;
  int count;
  F results[detail::OPERANDS], kept[detail::MOST_KEPT];
  bool stored[detail::OPERANDS] = {}, keeping[detail::MOST_KEPT] = {};
  // For looking values up.
  int columns = 0;
  const Real* table;
  const detail::Pattern* patterns;
  // For filling a table.
  bool filling = false;
  F key, found[2];
};

}  // namespace ok
