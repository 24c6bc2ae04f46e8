// The loops of every CUDA kernel. A generated `run(Row&)` says what happens to one row, and every thread of
// the row's team runs it. An elementwise kernel is one with a single pass and no reduction.
//
// A row may be split among blocks. The blocks of a cluster wait for each other after each pass. Others take a launch
// for each pass, which runs `run` from the top: it joins the chunks' terms from the passes before its own, makes its
// own, and skips the rest.
#pragma once

#define OK_KERNEL static __device__ __forceinline__ void

#include "cuda/gather.h"
#include "cuda/online.h"
#include "cuda/sums.h"
#include "cuda/sweeps.h"

namespace ok {

// One element of a row.
class At {
 public:
  template <int slot>
  OK_METHOD F load() const {
    if constexpr (slot < detail::OPERANDS) return values[slot];
    return 0;
  }

  OK_METHOD F position() const { return F(first_column + column); }
  OK_METHOD Exact exact_position() const { return exact_num(first_column + column); }

  template <int slot>
  OK_METHOD Counter counter() const {
    return drawn;
  }

  template <int slot>
  OK_METHOD B picked() const {
    if constexpr (slot < detail::OPERANDS) return detail::RUN_AXES ? indices[slot] == first_column : picks[slot] == column;
    return false;
  }

  template <int slot>
  OK_METHOD void store(F value) {
    if constexpr (slot < detail::OPERANDS) values[slot] = value, wholes[slot] = exact(value);
  }

  template <int slot>
  OK_METHOD void store(Exact value) {
    if constexpr (slot < detail::OPERANDS) wholes[slot] = value;
  }

  // Computing a value again is cheaper than the registers or shared memory that keeping it would take.
  template <int number>
  OK_METHOD void keep(F) {}

  template <int number>
  OK_METHOD F recall(F value) const {
    return value;
  }

  template <int number>
  OK_METHOD F look_up(F value) const {
    return value;
  }

 private:
  friend class Row;
  F values[detail::OPERANDS];
  Exact wholes[detail::OPERANDS];
  int picks[detail::OPERANDS], column;
  i64 indices[detail::OPERANDS], first_column;  // with runs, `first_column` is the position and `column` is 0
  Counter drawn;
};

class Row {
 public:
  OK_METHOD Row(detail::Cursor& cursor, detail::AllSums<>& sums) : cursor(cursor), sums(sums) {
    using namespace detail;
    constants.first_column = cursor.first_column();
    each_operand([&](auto slot) {
      constexpr int at = slot.value;
      constants.values[at] = MODE<at> == NUMBER ? F(cursor.call.operands[at].number) : 0;
      constants.wholes[at] = exact_num(MODE<at> == NUMBER ? cursor.call.operands[at].number : 0);
      constants.picks[at] = constants.indices[at] = -1, inside[at] = false;
      if constexpr (MODE<at> == NUMBERING) read_constant<at>(u64(cursor.start<at>()));
      if constexpr (at < OK_READS && MODE<at> == SPLAT) {
        read_constant<at>(cursor.constant<at>());
      }
    });
  }

  template <int slot>
  OK_METHOD F param() const {
    if constexpr (slot < OK_PARAMS) return F(cursor.call.params[slot]);
    return 0;
  }

  template <int slot>
  OK_METHOD Exact exact_param() const {
    if constexpr (slot < OK_PARAMS) return exact_num(cursor.call.params[slot]);
    return {};
  }

  OK_METHOD F width() const { return F(cursor.launch.width); }
  OK_METHOD Exact exact_width() const { return exact_num(cursor.launch.width); }

  template <int index>
  OK_METHOD Exact exact_size() const {
    if constexpr (detail::SIZE_AT<index> < OK_NUMBERS) return exact_num(cursor.launch.numbers[detail::SIZE_AT<index>]);
    return {};
  }

  template <int index>
  OK_METHOD F size() const {
    return real(exact_size<index>());
  }

  template <int slot>
  OK_METHOD Exact exact_load() const {
    if constexpr (detail::IS_LOADED<slot>) return widen_exactly(*cursor.start<slot>());  // a seed, in rows of one element
    if constexpr (slot < detail::OPERANDS) return constants.wholes[slot];
    return {};
  }

  // The seed's halves are the operand at `slot` and the next.
  template <int slot>
  OK_METHOD Key key() const {
    return {u32(exact_load<slot>().value), u32(exact_load<slot + 1>().value)};
  }

  template <int slot>
  OK_METHOD F load() const {
    return constants.load<slot>();
  }

  template <int slot>
  OK_METHOD B given() const {
    return detail::MODE<slot> != ABSENT;
  }

  template <int slot>
  OK_METHOD B in_row() const {
    if constexpr (slot < detail::OPERANDS) return inside[slot];
    return false;
  }

  // An operand's element at the position that the index at `slot` names.
  template <int operand, int slot>
  OK_METHOD F load_picked() const {
    if constexpr (detail::IS_LOADED<operand>) {
      return cursor.live && inside[slot] ? widen(cursor.element<operand>(constants.indices[slot])) : 0;
    }
    return load<operand>();
  }

  template <int slot>
  OK_METHOD auto elements() const {
    if constexpr (detail::IS_LOADED<slot>) {
      return Elements<detail::Element<slot>>{(const char*)cursor.start<slot>(), cursor.launch.strides[slot].along};
    } else {
      return Repeated{load<slot>(), exact_load<slot>()};
    }
  }

  template <class Body>
  OK_METHOD Scattered scatter(Exact count, Exact length, Body body) {
    const Scattered sums(cursor, scatters++);
    if (!is_skipping()) sums.add(cursor, int(count.value), length.value, body);
    return sums;
  }

  // Raising an error would make the host wait. The row's result is NaN already.
  template <int slot>
  OK_METHOD void require(B) {}

  template <int slot, class Value>
  OK_METHOD void store(Value value) const {
    if constexpr (detail::MODE<slot> == SPLAT) {
      if (leads() && cursor.split == 0 && !is_skipping()) *cursor.start<slot>() = narrow<detail::Element<slot>>(value);
    }
    if constexpr (detail::MODE<slot> == BLOCK_SUM) {
      const F total = detail::sum_over_block(cursor.live ? value : 0);
      if (threadIdx.x == 0) *cursor.start<slot>() = total;
    }
  }

  // A pass that reduces the terms which `body` gives for each element.
  template <class... Reducers, class Body>
  OK_METHOD Terms<sizeof...(Reducers)> reduce(Body body) {
    using namespace detail;
    using Totals = TotalsOf<Reducers...>;
    return join_pass<Totals>([&](Totals& totals, auto& some) {
      cursor.each_group([&](auto group) {
        some = terms_in<Totals>(group, body);
        if (!HELD) totals.absorb(some);
      });
    });
  }

  template <int pass, class... Reducers, class Body>
  OK_METHOD Terms<sizeof...(Reducers)> reduce_part(Body body) {
    using namespace detail;
    using Totals = TotalsOf<Reducers...>;
    if constexpr (!HAS_SWEEPS<pass>) return Totals::identity();
    return join_pass<Totals>([&](Totals& totals, auto&) {
      each_sweep<pass>(cursor, constants.values, [&](auto sweep) { sweep.reduce(totals, body); });
    });
  }

  template <int first_pass, class... Bodies>
  OK_METHOD void map_parts(Bodies... bodies) {
    if (!is_skipping()) detail::each_sweep<first_pass>(cursor, constants.values, [&](auto sweep) { sweep.map(bodies...); });
  }

  // Gives the whole row's totals. `walk(totals, some)` adds up the thread's terms: in `some` if they are in registers.
  template <class Totals, class Walk>
  OK_METHOD typename Totals::Values join_pass(Walk walk) {
    using namespace detail;
    const Launch& launch = cursor.launch;
    if (is_skipping()) return Totals::identity();
    const int pass = passes++;
    Totals totals;
    auto some = Totals::identity();
    if (cursor.is_staged() && pass < launch.stage) {
#pragma unroll 1
      for (int split = cursor.team.member; cursor.live && split < launch.splits; split += launch.team_size) {
        totals.absorb(Totals::read(partials(pass) + split, launch.splits));
      }
    } else {
      walk(totals, some);
    }
    const auto joined = cursor.team.join<Totals>(HELD ? some : totals.total());
    if ((CLUSTER > 1 || is_skipping()) && leads()) Totals::write(partials(pass) + cursor.split, launch.splits, joined);
    if constexpr (CLUSTER == 1) return joined;
    sync_cluster();
    return join_lanes<Totals, CLUSTER>(Totals::read(partials(pass) + threadIdx.x % CLUSTER, CLUSTER), CLUSTER - 1);
  }

  // One pass for the reductions of `first`, and for the sums of `second`, which reads their maxima. Gives the former
  // and `wanted` of the latter. A row in registers costs less in two passes.
  template <int wanted, class... Reducers, class First, class Second, class Update>
  OK_METHOD Terms<sizeof...(Reducers) + wanted> reduce_online(First first, Second second, Update update) {
    using namespace detail;
    using Firsts = TotalsOf<Reducers...>;
    if constexpr (HELD) {
      const auto peaks = reduce<Reducers...>(first);
      const auto sums = sum([&](At& at) { return leading<wanted>(second(at, peaks)); }, typename Counted<wanted>::Type{});
      return leading<Firsts::count + wanted>(peaks, sums);
    } else {
      constexpr int count = sizeof second(constants, Firsts::identity()) / sizeof(F);
      if (is_skipping()) return {};
      return leading<Firsts::count + wanted>(online_pass<Online<Firsts, count, Update>>(first, second, update));
    }
  }

  // The last pass, in which `body` stores the results that are as wide as the row.
  template <class Body>
  OK_METHOD void map(Body body) {
    using namespace detail;
    using Total = Accumulators<Places<0>, Sum>;
    if (is_skipping()) return;
    Accumulator<Sum> totals[OPERANDS];
    cursor.each_group([&](auto group) {
      group([&](auto& loaded, int column, int way) { map_pack(body, loaded, column, way, totals); });
    });
    each_operand([&](auto slot) {
      if constexpr (MODE<slot.value> == TOTAL) {
        const F total = cursor.team.join<Total>(terms(totals[slot.value].total()))[0];
        if (leads() && cursor.columns) *cursor.start<slot.value>() = total;
      }
    });
  }

  // Here computing keeps up with memory, so there are no tables.
  template <int slot, int count, class Body>
  OK_METHOD void map_with_table(Body body) {
    map(body);
  }

  // Whether this launch has made its pass over a split row.
  OK_METHOD bool is_skipping() const { return passes && cursor.is_staged() && passes > cursor.launch.stage; }

 private:
  detail::Cursor& cursor;
  detail::AllSums<>& sums;
  At constants;  // what all the row's elements have in common
  bool inside[detail::OPERANDS];
  int passes = 0, scatters = 0;

  OK_METHOD bool leads() const { return cursor.live && cursor.team.member == 0; }

  template <int slot, class T>
  OK_METHOD void read_constant(T value) {
    constants.values[slot] = widen(value), constants.wholes[slot] = widen_exactly(value);
    if constexpr (!__is_class(T)) read_index<slot>(value);
  }

  // An index is compared with positions, and never used as an address.
  template <int slot, class T>
  OK_METHOD void read_index(T index) {
    const u64 column = u64(index) - cursor.first_column();
    inside[slot] = u64(index) < u64(cursor.launch.width);
    constants.picks[slot] = column < u64(cursor.columns) ? int(column) : -1, constants.indices[slot] = index;
  }

  OK_METHOD F* partials(int pass) const {
    const detail::Launch& launch = cursor.launch;
    const i64 row = i64(cursor.tile) * launch.tile_rows + cursor.row;
    return cursor.call.partials + (row * OK_PASSES + pass) * launch.terms * launch.splits;
  }

  template <class Body, int... places>
  OK_METHOD auto sum(Body body, Places<places...>) {
    return reduce<detail::SumAt<places>...>(body);
  }

  template <class Online, class First, class Second, class Update>
  OK_METHOD auto online_pass(First& first, Second& second, Update& update) {
    using namespace detail;
    const Launch& launch = cursor.launch;
    const int pass = passes++;
    Online online(update);
    if (cursor.is_staged() && pass < launch.stage) {
#pragma unroll 1
      for (int split = cursor.team.member; cursor.live && split < launch.splits; split += launch.team_size) {
        online.merge(Online(update, partials(pass) + split, launch.splits));
      }
    } else {
      cursor.each_group([&](auto group) {
        online.raise(terms_in<typename Online::Firsts>(group, first));
        online.add(terms_in<typename Online::Sums>(group, [&](At& at) { return second(at, online.peaks); }));
      });
    }
    const bool is_part = CLUSTER > 1 || is_skipping();
    const auto in_team = [&](auto totals, auto own) { return cursor.team.join<decltype(totals)>(own); };
    const auto joined = online.finish(in_team, !is_part && launch.width);
    if (is_part && leads()) Online::write(partials(pass) + cursor.split, launch.splits, joined);
    if constexpr (CLUSTER == 1) return joined;
    sync_cluster();
    const auto in_cluster = [&](auto totals, auto own) { return join_lanes<decltype(totals), CLUSTER>(own, CLUSTER - 1); };
    return Online(update, partials(pass) + threadIdx.x % CLUSTER, CLUSTER).finish(in_cluster, true);
  }

  template <class Totals, class Group, class Body>
  OK_METHOD typename Totals::Values terms_in(Group& group, const Body& body) const {
    auto some = Totals::identity();
    group([&](auto& loaded, int column, int) { some = Totals::join(some, terms_of<Totals>(body, loaded, column)); });
    return some;
  }

  template <int count>
  OK_METHOD At element(detail::Packs<count>& loaded, int column, int lane) const {
    using namespace detail;
    At at = constants;
    at.column = RUN_AXES ? 0 : column + lane;
    if constexpr (RUN_AXES > 0) at.first_column = cursor.offset<POSITIONS>(column) + lane * cursor.launch.numbers[ROW_STRIDES_AT<POSITIONS>];
    each_operand([&](auto slot) {
      if constexpr (IS_LOADED<slot.value>) at.values[slot.value] = loaded.template of<slot.value>().get(lane);
      if constexpr (MODE<slot.value> == NUMBERING) {
        const u64 first = u64(cursor.start<slot.value>()) + cursor.offset<slot.value>(column);
        at.drawn = OK_DENSE_DRAWS && count > 1 ? dense_counter(first, lane) : counter_of(first + lane * cursor.launch.strides[slot.value].along);
      }
    });
    return at;
  }

  // Joins the terms of `length` lanes pairwise.
  template <class Totals, int length = 0, class Body, int count>
  OK_METHOD typename Totals::Values terms_of(Body& body, detail::Packs<count>& loaded, int column, int lane = 0) const {
    constexpr int half = (length ? length : count) / 2;
    if constexpr (half == 0) {
      At at = element(loaded, column, lane);
      return call(body, at);
    } else {
      const auto low = terms_of<Totals, half>(body, loaded, column, lane);
      return Totals::join(low, terms_of<Totals, half>(body, loaded, column, lane + half));
    }
  }

  template <class Body, int count>
  OK_METHOD void map_pack(Body& body, detail::Packs<count>& loaded, int column, int way, detail::Accumulator<Sum>* totals) {
    using namespace detail;
    F results[OPERANDS][count];
    Exact wholes[OPERANDS][count];
#pragma unroll
    for (int lane = 0; lane < count; lane++) {
      At at = element(loaded, column, lane);
      call(body, at);
      each_operand([&](auto slot) { results[slot.value][lane] = at.values[slot.value], wholes[slot.value][lane] = at.wholes[slot.value]; });
    }
    each_operand([&](auto slot) {
      constexpr int at = slot.value;
      if constexpr (at >= OK_READS && MODE<at> == VECTOR) {
        Pack<Element<at>, count> pack;
        if constexpr (IS_WHOLE<Element<at>>) pack.set(wholes[at]);
        if constexpr (!IS_WHOLE<Element<at>>) pack.set(results[at]);
        cursor.at<at, count>(column) = pack;
      }
      if constexpr (MODE<at> == ADD) sums.of<at>().add(cursor, column, way, results[at]);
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
#if OK_BATCH
#include "cuda/batch.h"
#endif

// Named for its op, as a profiler shows it.
extern "C" __global__ void __launch_bounds__(512, OK_RESIDENT)
#if OK_CLUSTER > 1
    __cluster_dims__(OK_CLUSTER, 1, 1)
#endif
#if OK_BATCH
    OK_NAME(const __grid_constant__ ok::detail::Launch launch, const __grid_constant__ ok::detail::Call shared,
            const __grid_constant__ ok::detail::Batch batch) {
  using namespace ok::detail;
  const Member& member = batch.owner_of(blockIdx.x);
  const Call call = member.call(shared);
  Cursor cursor(launch, call, blockIdx.x - ok::u32(member.first_block), member.width);
#else
    OK_NAME(const __grid_constant__ ok::detail::Launch launch, const __grid_constant__ ok::detail::Call call) {
  using namespace ok::detail;
  Cursor cursor(launch, call, blockIdx.x, launch.width);
#endif
  AllSums<> sums;
  const bool adds = ADDS && (!cursor.is_staged() || launch.stage == OK_PASSES - 1);
  cursor.begin();
  if (adds && !HELD) {
    each_sums(sums, [&](auto& one) { one.clear(cursor); });
    __syncthreads();
  }
#pragma unroll 1
  for (int done = launch.teams;; done += launch.teams) {
    cursor.load_ahead();
    ok::Row row(cursor, sums);
    ok::run(row);
    if (!ADDS || done >= cursor.rows) break;  // without sums, a tile has a row for each team
    cursor.advance();
  }
  if (adds) {
    cursor.set_live(true);
    each_sums(sums, [&](auto& one) {
      one.share(cursor);
      __syncthreads();
      one.write(cursor);
      if (HELD) __syncthreads();  // the next result's sums take the same memory
    });
  }
}

#if OK_UPDATE
#include "updates.h"
#endif

#endif
