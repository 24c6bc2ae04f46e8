// Where a thread's operands are, and how it walks its share of a row.
//
// A row is an unaligned head, whole packs, and a tail. A team's members take the packs in turn, so that a
// warp's accesses are contiguous, and then the head and the tail an element at a time. A thread takes the
// same elements in every pass: its stash needs no barrier, and a result may overwrite an input.
#pragma once

#include "cuda/packs.h"
#include "cuda/reduce.h"

namespace ok::detail {

class Cursor {
 public:
  const Plan& plan;
  const Call& call;
  Team team;
  u32 split, tile;  // which chunk of its rows the block has, and which of all the tiles
  int rows, columns;

  // Of the current row. A team that has run out of rows goes on with empty ones, for the barriers' sake.
  int row, head, packs, edges;
  bool live;

  OK_METHOD Cursor(const Plan& plan, const Call& call) : plan(plan), call(call), team(plan) {
    tile = plan.axes[0].divide(blockIdx.x);
    split = blockIdx.x - tile * plan.axes[0].size;
    each_operand([&](auto place) { data[place.value] = call.operands[place.value].data; });
    move(0, split);
    i64 first_row = 0;
#pragma unroll 1
    for (u32 axis = 1, rest = tile; rest; axis++) {
      const u32 quotient = plan.axes[axis].divide(rest), index = rest - quotient * plan.axes[axis].size;
      if (axis == 1) first_row = i64(index) * plan.tile_rows;
      move(axis, index);
      rest = quotient;
    }
    rows = int(min(plan.rows - first_row, i64(plan.tile_rows)));
    columns = int(min(plan.width - first_column(), i64(plan.chunk)));
  }

  OK_METHOD i64 first_column() const { return i64(split) * plan.chunk; }

  OK_METHOD void seek(int number) {
    row = number;
    live = row < rows;
    const int length = live ? columns : 0;
    each_operand([&](auto place) {
      constexpr int at = place.value;
      starts[at] = data[at] + (MODE<at> == ADD ? 0 : u32(row) * plan.walks[at].down);
      // Otherwise the compiler works the address out again for every access.
      if constexpr (MODE<at> == VECTOR) asm("" : "+l"(starts[at]));
      if constexpr (MODE<at> == VECTOR) __builtin_assume(__isGlobal(starts[at]));
    });
    head = 0;
    if constexpr (LEAD >= 0) head = min(int(-(u64(start<LEAD>()) / sizeof(Element<LEAD>)) % PACK), length);
    packs = u32(length - head) / PACK;
    edges = length - packs * PACK;
  }

  template <int place>
  OK_METHOD Element<place>* start() const {
    return (Element<place>*)starts[place];
  }

  template <int place, int count>
  OK_METHOD Pack<Element<place>, count>& at(int column) const {
    const i64 step = PACK == 1 ? plan.walks[place].along : sizeof(Element<place>);
    return *(Pack<Element<place>, count>*)((char*)start<place>() + column * step);
  }

  // Copies the row to shared memory, from where every pass then reads it.
  OK_METHOD void fill_stash() const {
    if (!OK_STASHED || !plan.stashes) return;
#pragma unroll 1
    for (int first = team.member, slot = threadIdx.x; first < packs;) {
      Packs<PACK> held[FILL_WAYS];
      each_way<FILL_WAYS>(first, [&](int way, int column) {
        each_stashed([&](auto place) { held[way].template of<place.value>() = at<place.value, PACK>(column); });
      });
      each_way<FILL_WAYS>(first, [&](int way, int column) {
        each_stashed([&](auto place) {
          stash<place.value>(slot + way * blockDim.x) = held[way].template of<place.value>();
          prefetch_next_row<place.value>(column);
        });
      });
      first += FILL_WAYS * plan.team_size, slot += FILL_WAYS * blockDim.x;
    }
  }

  // Calls `visit(packs, column)` for the thread's share of the row, and `rest()` after every few.
  template <class Visit, class Rest>
  OK_METHOD void walk(Visit visit, Rest rest) const {
#pragma unroll 1
    for (int first = team.member, slot = threadIdx.x; first < packs;) {
      Packs<PACK> held[WAYS];
      each_way<WAYS>(first, [&](int way, int column) {
        each_loaded([&](auto place) {
          auto& pack = held[way].template of<place.value>();
          if (IS_STASHED<place.value> && int(plan.stashes)) {
            pack = stash<place.value>(slot + way * blockDim.x);
          } else {
            pack = at<place.value, PACK>(column);
          }
        });
      });
      each_way<WAYS>(first, [&](int way, int column) { visit(held[way], column); });
      rest();
      first += WAYS * plan.team_size, slot += WAYS * blockDim.x;
    }
    if constexpr (PACK > 1) {
#pragma unroll 1
      for (int edge = team.member; edge < edges; edge += plan.team_size) {
        const int column = edge < head ? edge : edge + packs * PACK;
        Packs<1> held;
        each_loaded([&](auto place) { held.template of<place.value>() = at<place.value, 1>(column); });
        visit(held, column);
        rest();
      }
    }
  }

 private:
  char *data[OPERANDS], *starts[OPERANDS];  // of the block, and of the current row

  OK_METHOD void move(u32 axis, u32 index) {
    each_operand([&](auto place) { data[place.value] += index * plan.walks[place.value].grid[axis]; });
  }

  template <int ways, class Action>
  OK_METHOD void each_way(int first, Action action) const {
#pragma unroll
    for (int way = 0; way < ways; way++) {
      const int pack = first + way * plan.team_size;
      if (way == 0 || pack < packs) action(way, head + pack * PACK);
    }
  }

  template <class Action>
  OK_FN void each_loaded(Action action) {
    each_operand([&](auto place) {
      if constexpr (IS_LOADED<place.value>) action(place);
    });
  }

  template <class Action>
  OK_FN void each_stashed(Action action) {
    each_operand([&](auto place) {
      if constexpr (IS_STASHED<place.value>) action(place);
    });
  }

  // While a team works through one row's passes, its next row is on the way to the cache.
  template <int place>
  OK_METHOD void prefetch_next_row(int column) const {
    const char* next = (char*)&at<place, PACK>(column) + plan.teams * plan.walks[place].down;
    if (ADDS && row + plan.teams < rows) asm volatile("prefetch.global.L2 [%0];" : : "l"(next));
  }

  template <int place>
  OK_METHOD Pack<Element<place>, PACK>& stash(int slot) const {
    return ((Pack<Element<place>, PACK>*)(ok_shared + int(plan.walks[place].shared)))[slot];
  }
};

}  // namespace ok::detail
