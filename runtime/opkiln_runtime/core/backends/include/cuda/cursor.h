// Where a thread's operands are, and how it loops over its share of a row.
//
// A row is an unaligned head, whole packs, and a tail. A team's members take the packs in turn, so that a
// warp's accesses are contiguous, and then the head and the tail an element at a time. A thread takes the
// same elements in every pass: what it keeps needs no barrier, and a result may overwrite an input.
#pragma once

#include "cuda/packs.h"
#include "cuda/reduce.h"
#include "cuda/runs.h"

namespace ok::detail {

class Cursor {
 public:
  const Launch& launch;
  const Call& call;
  Team team;
  u32 split, tile;  // which chunk of its rows the block has, and which of all the tiles
  int rows, columns;

  // Of the current row. A team that has run out of rows goes on with empty ones, for the barriers' sake.
  int row, head, packs, edges;
  bool live;

  OK_METHOD Cursor(const Launch& launch, const Call& call, u32 block, i64 width) : launch(launch), call(call), team(launch) {
    constexpr bool is_whole = HELD && !ADDS;  // such a row is never split
    tile = is_whole ? block : launch.axes[0].divide(block);
    split = is_whole ? 0 : block - tile * launch.axes[0].size;
    each_operand([&](auto slot) { data[slot.value] = call.operands[slot.value].data; });
    move(0, split);
    u32 rest = tile;
    rows = move_along(1, rest) < launch.full_tiles ? launch.tile_rows : launch.short_rows;
#pragma unroll 1
    for (u32 axis = 2; rest; axis++) move_along(axis, rest);
    columns = is_whole ? int(width) : int(max(min(width - first_column(), i64(launch.chunk)), 0ll));
  }

  OK_METHOD i64 first_column() const { return i64(split) * launch.chunk; }

  // Whether each pass has a launch of its own.
  OK_METHOD bool is_staged() const { return !HELD && CLUSTER == 1 && launch.splits > 1; }

  // Goes to the team's first row.
  OK_METHOD void begin() {
    row = team.number;
    each_operand([&](auto slot) { starts[slot.value] = below<slot.value>(data[slot.value], row); });
    head = 0;
    // The rows that a block adds up all have the same head.
    if constexpr (LEAD >= 0 && OK_EDGES) head = min(int(-(u64(ADDS ? data[LEAD] : starts[LEAD]) / sizeof(Element<LEAD>)) % PACK), columns);
    set_live(row < rows);
    if (live) load_share<true>(current, starts);
    fill_cache();
  }

  // Starts the loads of the team's next row, which arrives during the passes over this one.
  OK_METHOD void load_ahead() {
    if (!ADDS || row + launch.teams >= rows) return;
    char* ahead[OPERANDS];
    each_operand([&](auto slot) { ahead[slot.value] = below<slot.value>(starts[slot.value], launch.teams); });
    load_share<false>(next, ahead);
    each_operand([&](auto slot) {
      if constexpr (IS_READ_AHEAD<slot.value>) starts[slot.value] = ahead[slot.value];
    });
  }

  OK_METHOD void advance() {
    row += launch.teams;
    if (row >= rows) set_live(false);
    each_operand([&](auto slot) {
      constexpr int at = slot.value;
      if constexpr (!IS_HELD<at> && !IS_READ_AHEAD<at>) starts[at] = below<at>(starts[at], launch.teams);
      if constexpr (IS_CACHED<at> || MODE<at> == SPLAT) current.single.template of<at>() = next.single.template of<at>();
#pragma unroll
      for (int way = 0; way < HELD * IS_CACHED<at>; way++) current.packs[way].template of<at>() = next.packs[way].template of<at>();
    });
    fill_cache();
  }

  OK_METHOD void set_live(bool has_row) {
    live = has_row;
    packs = live ? u32(columns - head) / PACK : 0;
    edges = live ? columns - packs * PACK : 0;
  }

  template <int slot>
  OK_METHOD Element<slot>* start() const {
    return (Element<slot>*)starts[slot];
  }

  template <int slot, int count>
  OK_METHOD Pack<Element<slot>, count>& at(int column) const {
    return *(Pack<Element<slot>, count>*)address<slot>(starts[slot], column);
  }

  // At a position in the whole row, which may lie outside the block's chunk.
  template <int slot>
  OK_METHOD Element<slot> element(i64 position) const {
    if constexpr (RUN_AXES > 0) return *(Element<slot>*)(starts[slot] + offset_in_runs<slot>(launch, column_in_runs(launch, position)));
    return *(Element<slot>*)(starts[slot] + (position - first_column()) * launch.strides[slot].along);
  }

  // The value of an operand that has one for each row.
  template <int slot>
  OK_METHOD Element<slot> constant() {
    return current.single.template of<slot>().items[0];
  }

  // Calls `visit(group)` for the thread's share of the row, a few packs at a time. In turn, `group(action)` calls
  // `action(packs, column, way)` for each of them. A single element's `way` is WAYS.
  template <class Visit>
  OK_METHOD void each_group(Visit visit) {
    if constexpr (HELD) {
      visit([&](auto action) {
        each_held([&](int way, int column) { action(with_weights(current.packs[way], column), column, way); },
                  [&](int column) { action(with_weights(current.single, column), column, WAYS); });
      });
    } else {
#pragma unroll 1
      for (int first = team.member, cell = threadIdx.x; first < packs;) {
        Packs<PACK> loaded[WAYS];
        each_way<WAYS>(first, [&](int way, int column) {
          each_loaded([&](auto slot) {
            auto& pack = loaded[way].template of<slot.value>();
            if (IS_CACHED<slot.value> && int(launch.caches)) {
              pack = cached<slot.value>(cell + way * blockDim.x);
            } else {
              load<slot.value>(pack, column, starts);
            }
          });
        });
        visit([&](auto action) { each_way<WAYS>(opaque(first), [&](int way, int column) { action(loaded[way], column, way); }); });
        first += WAYS * launch.team_size, cell += WAYS * blockDim.x;
      }
#pragma unroll 1
      for (int edge = team.member; OK_EDGES && edge < edges; edge += launch.team_size) {
        Packs<1> single = elements_at(column_of(edge));
        visit([&](auto action) { action(single, column_of(edge), WAYS); });
      }
    }
  }

  // The columns of a row that is held in registers. Its team has a member for each element of the head and the tail.
  template <class OnPack, class OnEdge>
  OK_METHOD void each_held(OnPack on_pack, OnEdge on_edge) const {
    each_way<HELD>(team.member, on_pack);
    if constexpr (OK_EDGES) {
      if (team.member < edges) on_edge(column_of(team.member));
    }
  }

  OK_METHOD Packs<1> elements_at(int column) const {
    Packs<1> single;
    each_loaded([&](auto slot) { load<slot.value>(single.template of<slot.value>(), column, starts); });
    return single;
  }

  // The bytes from the start of the block's chunk to a column of it. With runs, they count from the row's start.
  template <int slot>
  OK_METHOD i64 offset(int column) const {
    if constexpr (RUN_AXES > 0) return offset_in_runs<slot>(launch, first_column() + column);
    return column * (PACK == 1 || MODE<slot> != VECTOR ? launch.strides[slot].along : sizeof(Element<slot>));
  }

  // ptxas cannot tell that this is `number`. So the first pack's arithmetic gets a branch of its own, and all the
  // loads stay ahead of it.
  OK_METHOD int opaque(int number) const { return number + launch.axes[0].zero; }

 private:
  // What a thread has of a row in registers. `single` is its element of the head or the tail, and the per-row values.
  struct Share {
    Packs<PACK> packs[HELD ? HELD : 1];
    Packs<1> single;
  };

  char *data[OPERANDS], *starts[OPERANDS];  // of the block, and of the current row
  Share current = {}, next = {};

  OK_METHOD void move(u32 axis, u32 index) {
    each_operand([&](auto slot) { data[slot.value] += index * launch.strides[slot.value].grid[axis]; });
  }

  // Takes the block's index along an axis out of `rest`, and gives it.
  OK_METHOD u32 move_along(u32 axis, u32& rest) {
    const u32 quotient = launch.axes[axis].divide(rest), index = rest - quotient * launch.axes[axis].size;
    move(axis, index);
    rest = quotient;
    return index;
  }

  OK_METHOD int column_of(int edge) const { return edge < head ? edge : edge + packs * PACK; }

  template <int ways, class Action>
  OK_METHOD void each_way(int first, Action action) const {
#pragma unroll
    for (int way = 0; way < ways; way++) {
      const int pack = first + way * launch.team_size;
      if (pack < packs) action(way, head + pack * PACK);
    }
  }

  template <class Action>
  OK_FN void each_loaded(Action action) {
    each_operand([&](auto slot) {
      if constexpr (IS_LOADED<slot.value>) action(slot);
    });
  }

  template <class Action>
  OK_FN void each_cached(Action action) {
    each_operand([&](auto slot) {
      if constexpr (IS_CACHED<slot.value>) action(slot);
    });
  }

  template <int slot>
  OK_METHOD char* below(char* start, u32 count) const {
    if constexpr (MODE<slot> != ADD) start += count * launch.strides[slot].down;
    // Otherwise the compiler works the address out again for every access.
    if constexpr (MODE<slot> == VECTOR) asm("" : "+l"(start));
    return start;
  }

  template <int slot>
  OK_METHOD Element<slot>* address(char* start, int column) const {
    __builtin_assume(__isGlobal(start));
    return (Element<slot>*)(start + (MODE<slot> == SPLAT ? 0 : offset<slot>(column)));
  }

  template <int slot, int count>
  OK_METHOD void load(Pack<Element<slot>, count>& pack, int column, char* const* from) const {
    const Element<slot>* first = address<slot>(from[slot], column);
    if constexpr (IS_UNALIGNED<slot> && count > 1) {
      load_unaligned(pack, first);
    } else if constexpr (IS_REPEATED<slot>) {
      pack.gather([item = *first](int) { return item; });
    } else {
      pack = *(const Pack<Element<slot>, count>*)first;
    }
  }

  template <bool is_first>
  OK_METHOD void load_share(Share& share, char* const* from) const {
    const auto load_held = [&](auto& loaded, int column) {
      each_operand([&](auto slot) {
        constexpr int at = slot.value;
        if constexpr (IS_HELD<at> && (is_first || IS_CACHED<at>)) load<at>(loaded.template of<at>(), column, from);
      });
    };
    each_held([&](int way, int column) { load_held(share.packs[way], column); },
              [&](int column) { load_held(share.single, column); });
    each_operand([&](auto slot) {
      constexpr int at = slot.value;
      if constexpr (at < OK_READS && MODE<at> == SPLAT) load<at>(share.single.template of<at>(), 0, from);
    });
  }

  template <int count>
  OK_METHOD Packs<count>& with_weights(Packs<count>& loaded, int column) const {
    each_loaded([&](auto slot) {
      if constexpr (!IS_HELD<slot.value>) load<slot.value>(loaded.template of<slot.value>(), column, starts);
    });
    return loaded;
  }

  // Copies the row to shared memory, from where every pass then reads it.
  OK_METHOD void fill_cache() const {
    if (HELD || !OK_CACHED || !launch.caches) return;
#pragma unroll 1
    for (int first = team.member, cell = threadIdx.x; first < packs;) {
      Packs<PACK> loaded[FILL_WAYS];
      each_way<FILL_WAYS>(first, [&](int way, int column) {
        each_cached([&](auto slot) { load<slot.value>(loaded[way].template of<slot.value>(), column, starts); });
      });
      each_way<FILL_WAYS>(first, [&](int way, int column) {
        each_cached([&](auto slot) {
          cached<slot.value>(cell + way * blockDim.x) = loaded[way].template of<slot.value>();
          prefetch_next_row<slot.value>(column);
        });
      });
      first += FILL_WAYS * launch.team_size, cell += FILL_WAYS * blockDim.x;
    }
  }

  // A team that sums a weight's gradient (ADDS) takes many rows in turn. A row kept in shared memory has no
  // registers for `load_ahead` to fill, so this prefetches the same column of the next row into L2 instead.
  template <int slot>
  OK_METHOD void prefetch_next_row(int column) const {
    const char* ahead = (char*)&at<slot, 1>(column) + launch.teams * launch.strides[slot].down;
    if (ADDS && row + launch.teams < rows) asm volatile("prefetch.global.L2 [%0];" : : "l"(ahead));
  }

  template <int slot>
  OK_METHOD Pack<Element<slot>, PACK>& cached(int cell) const {
    return ((Pack<Element<slot>, PACK>*)(ok_shared + int(launch.strides[slot].shared)))[cell];
  }
};

}  // namespace ok::detail
