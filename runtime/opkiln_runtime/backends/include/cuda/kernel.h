// The loops of every CUDA kernel. A generated `run(Row&)` says what happens to one row, and every thread of
// the row's team runs it. An elementwise kernel is one with a single pass and no reduction.
//
// A row that is split among blocks takes a launch for each pass. Each launch runs `run` from the top: it
// joins the chunks' terms from the passes before its own, makes its own, and skips the rest.
#pragma once

#define OK_KERNEL static __device__ __forceinline__ void

#include "cuda/sums.h"
#include "maths.h"

namespace ok {

// One element of a row.
class At {
 public:
  template <int place>
  OK_METHOD F load() const {
    if constexpr (place < detail::OPERANDS) return values[place];
    return 0;
  }

  OK_METHOD F position() const { return F(first_column + column); }

  template <int place>
  OK_METHOD B picked() const {
    if constexpr (place < detail::OPERANDS) return picks[place] == column;
    return false;
  }

  template <int place>
  OK_METHOD void store(F value) {
    if constexpr (place < detail::OPERANDS) values[place] = value;
  }

  // Working a value out again is cheaper than the shared memory that keeping it would take.
  template <int slot>
  OK_METHOD void keep(F) {}

  template <int slot>
  OK_METHOD F recall(F value) const {
    return value;
  }

  template <int slot>
  OK_METHOD F look_up(F value) const {
    return value;
  }

 private:
  friend class Row;
  F values[detail::OPERANDS];
  int picks[detail::OPERANDS], column;
  i64 first_column;
};

class Row {
 public:
  OK_METHOD explicit Row(detail::Cursor& cursor) : cursor(cursor) {
    using namespace detail;
    constants.first_column = cursor.first_column();
    each_operand([&](auto place) {
      constexpr int at = place.value;
      constants.values[at] = MODE<at> == NUMBER ? F(cursor.call.operands[at].number) : 0;
      constants.picks[at] = -1, inside[at] = false;
      if constexpr (at < OK_READS && MODE<at> == SPLAT) {
        if (cursor.live) read_constant<at>(*cursor.start<at>());
      }
    });
  }

  template <int place>
  OK_METHOD F param() const {
    if constexpr (place < OK_PARAMS) return F(cursor.call.params[place]);
    return 0;
  }

  OK_METHOD F width() const { return F(cursor.plan.width); }

  template <int place>
  OK_METHOD F load() const {
    return constants.load<place>();
  }

  template <int place>
  OK_METHOD B given() const {
    return detail::MODE<place> != ABSENT;
  }

  template <int place>
  OK_METHOD B in_row() const {
    if constexpr (place < detail::OPERANDS) return inside[place];
    return false;
  }

  // Raising an error would make the host wait. The row's result is NaN already.
  template <int place>
  OK_METHOD void require(B) {}

  template <int place>
  OK_METHOD void store(F value) const {
    if constexpr (detail::MODE<place> == SPLAT) {
      if (leads() && cursor.split == 0 && !is_skipping()) *cursor.start<place>() = narrow<detail::Element<place>>(value);
    }
  }

  // A pass that reduces the terms which `body` gives for each element.
  template <class... Reducers, class Body>
  OK_METHOD Terms<sizeof...(Reducers)> reduce(Body body) {
    using namespace detail;
    using Totals = Accumulators<typename Counted<sizeof...(Reducers)>::Type, Reducers...>;
    const Plan& plan = cursor.plan;
    if (is_skipping()) return Totals::identity();
    const int pass = passes++;
    Totals totals;
    if (pass < plan.stage) {
#pragma unroll 1
      for (int split = cursor.team.member; cursor.live && split < plan.splits; split += plan.team_size) {
        totals.absorb(Totals::read(partials(pass) + split, plan.splits));
      }
    } else {
      auto some = Totals::identity();
      cursor.walk([&](auto& held, int column) { some = Totals::join(some, terms_of<Totals>(body, held, column)); },
                  [&] { totals.absorb(some), some = Totals::identity(); });
    }
    const auto joined = cursor.team.join<Totals>(totals.total());
    if (is_skipping() && leads()) Totals::write(partials(pass) + cursor.split, plan.splits, joined);
    return joined;
  }

  // The last pass, in which `body` stores the results that are as wide as the row.
  template <class Body>
  OK_METHOD void map(Body body) {
    using namespace detail;
    using Total = Accumulators<Places<0>, Sum>;
    if (is_skipping()) return;
    Accumulator<Sum> totals[OPERANDS];
    cursor.walk([&](auto& held, int column) { map_pack(body, held, column, totals); }, [] {});
    each_operand([&](auto place) {
      if constexpr (MODE<place.value> == TOTAL) {
        const F total = cursor.team.join<Total>(terms(totals[place.value].total()))[0];
        if (leads() && cursor.columns) *cursor.start<place.value>() = total;
      }
    });
  }

  // Here computing keeps up with memory, so there are no tables.
  template <int place, int slots, class Body>
  OK_METHOD void map_with_table(Body body) {
    map(body);
  }

  // Whether this launch has made its pass over a split row.
  OK_METHOD bool is_skipping() const { return passes && cursor.plan.splits > 1 && passes > cursor.plan.stage; }

 private:
  detail::Cursor& cursor;
  At constants;  // what all the row's elements have in common
  bool inside[detail::OPERANDS];
  int passes = 0;

  OK_METHOD bool leads() const { return cursor.live && cursor.team.member == 0; }

  template <int place, class T>
  OK_METHOD void read_constant(T value) {
    constants.values[place] = widen(value);
    read_index<place>(value);
  }

  // An index is compared with positions, and never used as an address.
  template <int place, class T>
  OK_METHOD void read_index(T index) {
    const u64 column = u64(index) - cursor.first_column();
    inside[place] = u64(index) < u64(cursor.plan.width);
    constants.picks[place] = column < u64(cursor.columns) ? int(column) : -1;
  }
  template <int place>
  OK_METHOD void read_index(f16) {}
  template <int place>
  OK_METHOD void read_index(bf16) {}

  OK_METHOD F* partials(int pass) const {
    const detail::Plan& plan = cursor.plan;
    const i64 row = i64(cursor.tile) * plan.tile_rows + cursor.row;
    return cursor.call.partials + (row * OK_PASSES + pass) * plan.terms * plan.splits;
  }

  template <int count>
  OK_METHOD At element(detail::Packs<count>& held, int column, int lane) const {
    At at = constants;
    at.column = column + lane;
    detail::each_operand([&](auto place) {
      if constexpr (detail::IS_LOADED<place.value>) at.values[place.value] = held.template of<place.value>().get(lane);
    });
    return at;
  }

  // Joins the terms of `length` lanes pairwise.
  template <class Totals, int length = 0, class Body, int count>
  OK_METHOD typename Totals::Values terms_of(Body& body, detail::Packs<count>& held, int column, int lane = 0) const {
    constexpr int half = (length ? length : count) / 2;
    if constexpr (half == 0) {
      At at = element(held, column, lane);
      return call(body, at);
    } else {
      const auto low = terms_of<Totals, half>(body, held, column, lane);
      return Totals::join(low, terms_of<Totals, half>(body, held, column, lane + half));
    }
  }

  template <class Body, int count>
  OK_METHOD void map_pack(Body& body, detail::Packs<count>& held, int column, detail::Accumulator<Sum>* totals) const {
    using namespace detail;
    F results[OPERANDS][count];
#pragma unroll
    for (int lane = 0; lane < count; lane++) {
      At at = element(held, column, lane);
      call(body, at);
      each_operand([&](auto place) { results[place.value][lane] = at.values[place.value]; });
    }
    each_operand([&](auto place) {
      constexpr int at = place.value;
      if constexpr (at >= OK_READS && MODE<at> == VECTOR) {
        Pack<Element<at>, count> pack;
        pack.set(results[at]);
        cursor.at<at, count>(column) = pack;
      }
      if constexpr (MODE<at> == ADD) ColumnSums<at>(cursor).add(column, results[at]);
      if constexpr (MODE<at> == TOTAL) {
        F sum = results[at][0];
#pragma unroll
        for (int lane = 1; lane < count; lane++) sum += results[at][lane];
        totals[at].absorb(sum);
      }
    });
  }
};

OK_KERNEL run(Row& row);

}  // namespace ok

#ifdef OK_NAME

// Named for its op, as a profiler shows it.
extern "C" __global__ void __launch_bounds__(512, OK_RESIDENT)
    OK_NAME(const __grid_constant__ ok::detail::Plan plan, const __grid_constant__ ok::detail::Call call) {
  using namespace ok::detail;
  Cursor cursor(plan, call);
  const bool adds = ADDS && (plan.splits == 1 || plan.stage == OK_PASSES - 1);
  if (adds) {
    each_column_sums(cursor, [](auto sums) { sums.clear(); });
    __syncthreads();
  }
  int first = 0;
#pragma unroll 1
  do {
    cursor.seek(first + cursor.team.number);
    ok::Row row(cursor);
    cursor.fill_stash();
    ok::run(row);
  } while (ADDS && (first += plan.teams) < cursor.rows);  // otherwise a tile has a row for each team
  if (adds) {
    __syncthreads();
    each_column_sums(cursor, [](auto sums) { sums.write(); });
  }
}

#endif
