// Runs the sweeps of parts.h over one row. A team's members take a sweep's packs in turn, and each pass reads its
// operands again, which the hardware's caches serve.
//
//   OK_WIDE  for each stream, whether it moves 16 bytes at a time. A sweep with no such stream takes single elements.
#pragma once

#ifndef OK_SWEEPS
#define OK_SWEEPS
#define OK_STREAMS
#define OK_PIECES
#define OK_WIDE
#define OK_ACCESSES 0
#endif

#include "cuda/sums.h"
#include "parts.h"

namespace ok::detail {

using AllStreams = Counted<STREAMS>::Type;
constexpr bool WIDE[] = {OK_WIDE false};

template <int stream>
constexpr int SLOT_OF = STREAM[stream].slot;

template <int... streams>
__device__ constexpr int pack_of(Places<streams...>) {
  return (WIDE[streams] || ...) ? PACK : 1;
}

template <int... streams>
__device__ constexpr int count_reads(Places<streams...>) {
  return (0 + ... + IS_LOADED<SLOT_OF<streams>>);
}

// How many of a sweep's elements are in the block's chunk.
template <int sweep>
OK_FN int columns_of(const Cursor& cursor) {
  return int(min(max(cursor.launch.numbers[sweep] - cursor.first_column(), i64(0)), i64(cursor.launch.chunk)));
}

template <int stream>
OK_FN i64 position_of(const Launch& launch, i64 index) {
  return launch.numbers[OFFSET_AT<stream>] + index * step_of<stream>(launch.numbers);
}

template <int stream>
OK_FN bool is_in_bounds(const Launch& launch, i64 index) {
  if constexpr (STREAM[stream].spacing == BOUNDED) {
    return index >= launch.numbers[BOUNDS_AT<stream>] && index < launch.numbers[BOUNDS_AT<stream> + 1];
  }
  return true;
}

template <int stream, int... earlier>
__device__ constexpr int set_of(Places<earlier...>) {
  return (0 + ... + (SLOT_OF<earlier> == SLOT_OF<stream>));
}

// The sums of one stream of a result that is summed over rows.
template <int stream>
struct StreamSums : ColumnSums<SLOT_OF<stream>, set_of<stream>(typename Counted<stream>::Type{})> {
  OK_METHOD void write(const Cursor& cursor) const {
    constexpr int sweep = STREAM[stream].sweep;
    StreamSums::ColumnSums::write(cursor, columns_of<sweep>(cursor), [&](int column) {
      return position_of<stream>(cursor.launch, cursor.first_column() + column) * cursor.launch.strides[SLOT_OF<stream>].along;
    });
  }
};

// Calls `action` on all the sums of a kernel, with sweeps or without.
template <class Action>
OK_FN void each_sums(AllSums<>& sums, Action action) {
  if constexpr (SWEEPS == 0) sums.each(action);
  each_of([&](auto stream) {
    if constexpr (MODE<SLOT_OF<stream.value>> == ADD) {
      StreamSums<stream.value> one;
      action(one);
    }
  }, AllStreams{});
}

template <int stream, int count>
struct StreamPack {
  Pack<Element<SLOT_OF<stream>>, count> pack;
};

// A pack of each stream. Of a wide pair, the even stream has the first half of their elements and the odd one the rest.
template <int count, class Streams>
struct StreamPacks;

template <int count, int... streams>
struct StreamPacks<count, Places<streams...>> : StreamPack<streams, count>... {
  template <int stream>
  OK_METHOD auto& of() {
    return StreamPack<stream, count>::pack;
  }
};

template <int sweep>
class Sweep {
 public:
  // `constants` has the operands that do not vary along the row.
  OK_METHOD Sweep(const Cursor& cursor, const F* constants) : cursor(cursor), launch(cursor.launch), constants(constants) {}

  // Adds its pieces' terms to `totals`.
  template <class Totals, class Body>
  OK_METHOD void reduce(Totals& totals, const Body& body) const {
    each_pack([&](Loaded& loaded, i64 index) {
      auto some = Totals::identity();
      each_piece(loaded, index, [&](auto, Part& at, int) { some = Totals::join(some, call(body, at)); });
      totals.absorb(some);
    });
  }

  // `bodies` are those of the passes that store, from this sweep's stage on.
  template <class... Bodies>
  OK_METHOD void map(const Bodies&... bodies) const {
    each_pack([&](Loaded& loaded, i64 index) {
      F results[OWN + 1][COUNT];
      Exact wholes[OWN + 1][COUNT];
      each_piece(loaded, index, [&](auto piece, Part& at, int lane) {
        constexpr int pass = PIECE[piece.value].pass - SWEEP[sweep].stage;
        call(nth<pass>(bodies...), at);
        each_access<piece.value>([&](auto access, auto stream) {
          if constexpr (SLOT_OF<stream.value> >= OK_READS) {
            constexpr int to = stream.value - FIRST;
            results[to][lane] = at.values[access.value], wholes[to][lane] = at.wholes[access.value];
          }
        });
      });
      each_of([&](auto stream) {
        constexpr int slot = SLOT_OF<stream.value>;
        if constexpr (MODE<slot> == ADD) {
          StreamSums<stream.value>().add(cursor, int(index - cursor.first_column()), 0, results[stream.value - FIRST]);
        } else if constexpr (slot >= OK_READS && IS_WHOLE<Element<slot>>) {
          store<stream.value>(wholes, index);
        } else if constexpr (slot >= OK_READS) {
          store<stream.value>(results, index);
        }
      }, Streams{});
    });
  }

 private:
  using Streams = StreamsOf<sweep>;
  static constexpr int FIRST = SWEEP[sweep].first_stream, OWN = SWEEP[sweep].streams, COUNT = pack_of(Streams{});
  static constexpr int IN_FLIGHT = COUNT == 1 || count_reads(Streams{}) <= 4 ? 2 : 1;
  using Loaded = StreamPacks<COUNT, Streams>;

  template <int stream>
  static constexpr bool IS_PAIRED = WIDE[stream] && (STREAM[stream].spacing == EVEN || STREAM[stream].spacing == ODD);
  template <int stream>
  static constexpr int IS_SECOND = WIDE[stream] && STREAM[stream].spacing == ODD;

  const Cursor& cursor;
  const Launch& launch;
  const F* constants;

  // Calls `action(access, stream)` for each access that is in range.
  template <int piece, class Action>
  OK_FN void each_access(Action action) {
    each_of([&](auto access) {
      constexpr int stream = PIECE[piece].streams[access.value] - 1;
      if constexpr (stream >= 0) action(access, Slot<stream>{});
    }, AccessesOf<piece>{});
  }

  // Calls `visit(loaded, index)` for the thread's packs in the block's chunk of the sweep.
  template <class Visit>
  OK_METHOD void each_pack(Visit visit) const {
    const i64 start = cursor.first_column();
    const int packs = cursor.live ? columns_of<sweep>(cursor) / COUNT : 0;
#pragma unroll 1
    for (int first = cursor.team.member; first < packs; first += IN_FLIGHT * launch.team_size) {
      Loaded loaded[IN_FLIGHT];
#pragma unroll
      for (int way = 0; way < IN_FLIGHT; way++) {
        const int pack = first + way * launch.team_size;
        if (pack < packs) each_of([&](auto stream) { load<stream.value>(loaded[way], start + pack * COUNT); }, Streams{});
      }
#pragma unroll
      for (int way = 0; way < IN_FLIGHT; way++) {
        const int pack = cursor.opaque(first) + way * launch.team_size;
        if (pack < packs) visit(loaded[way], start + pack * COUNT);
      }
    }
  }

  // Calls `visit(piece, at, lane)` for each element of a pack, with `at` filled for each of the sweep's pieces.
  template <class Visit>
  OK_METHOD void each_piece(Loaded& loaded, i64 index, Visit visit) const {
#pragma unroll
    for (int lane = 0; lane < COUNT; lane++) {
      each_of([&](auto piece) {
        Part at = {};
        each_access<piece.value>([&](auto access, auto stream) { fill<access.value, stream.value>(at, loaded, index, lane); });
        visit(piece, at, lane);
      }, PiecesOf<sweep>{});
    }
  }

  template <int access, int stream>
  OK_METHOD void fill(Part& at, Loaded& loaded, i64 index, int lane) const {
    constexpr int slot = SLOT_OF<stream>;
    if constexpr (slot == COVERS) {
      at.is_covered[access] = is_in_bounds<stream>(launch, index + lane);
    } else if constexpr (slot == POSITION) {
      at.wholes[access] = exact_num(position_of<stream>(launch, index + lane));
    } else if constexpr (slot < OK_READS) {
      at.values[access] = IS_LOADED<slot> ? value<stream>(loaded, lane) : constants[slot];
    }
  }

  // Of a wide stream's pack, and otherwise of one element.
  template <int stream>
  OK_METHOD auto* address(i64 index) const {
    constexpr int slot = SLOT_OF<stream>, second = IS_SECOND<stream>;
    constexpr bool is_wide = WIDE[stream];
    char* start = (char*)cursor.start<slot>();
    __builtin_assume(__isGlobal(start));
    if constexpr (is_wide) {
      return (Pack<Element<slot>, COUNT>*)((Element<slot>*)start + position_of<stream - second>(launch, index)) + second;
    } else {
      return (Element<slot>*)(start + position_of<stream>(launch, index) * launch.strides[slot].along);
    }
  }

  template <int stream>
  OK_METHOD void load(Loaded& loaded, i64 index) const {
    if constexpr (IS_LOADED<SLOT_OF<stream>> && WIDE[stream]) {
      loaded.template of<stream>() = *address<stream>(index);
    } else if constexpr (IS_LOADED<SLOT_OF<stream>>) {
      loaded.template of<stream>().gather([&](int lane) {
        return is_in_bounds<stream>(launch, index + lane) ? *address<stream>(index + lane) : Element<SLOT_OF<stream>>{};
      });
    }
  }

  template <int stream>
  OK_FN F value(Loaded& loaded, int lane) {
    if constexpr (IS_PAIRED<stream>) {
      constexpr int even = stream - IS_SECOND<stream>;
      const int element = 2 * lane + IS_SECOND<stream>;
      return element < COUNT ? loaded.template of<even>().get(element) : loaded.template of<even + 1>().get(element - COUNT);
    } else {
      return loaded.template of<stream>().get(lane);
    }
  }

  template <int stream, class Value>
  OK_METHOD void store(const Value (&results)[OWN + 1][COUNT], i64 index) const {
    using T = Element<SLOT_OF<stream>>;
    if constexpr (WIDE[stream]) {
      Value values[COUNT];
#pragma unroll
      for (int lane = 0; lane < COUNT; lane++) {
        const int element = lane + IS_SECOND<stream> * COUNT;
        values[lane] = IS_PAIRED<stream> ? results[stream - FIRST - IS_SECOND<stream> + element % 2][element / 2] : results[stream - FIRST][lane];
      }
      Pack<T, COUNT> pack;
      pack.set(values);
      *address<stream>(index) = pack;
    } else {
#pragma unroll
      for (int lane = 0; lane < COUNT; lane++) *address<stream>(index + lane) = narrow<T>(results[stream - FIRST][lane]);
    }
  }
};

template <int stage, int... sweeps>
__device__ constexpr bool has_sweeps(Places<sweeps...>) {
  return ((SWEEP[sweeps].stage == stage) || ...);
}

template <int stage>
constexpr bool HAS_SWEEPS = has_sweeps<stage>(Counted<SWEEPS>::Type{});

// Runs `action` on each sweep of a stage.
template <int stage, class Action>
OK_FN void each_sweep(const Cursor& cursor, const F* constants, Action action) {
  each_of([&](auto sweep) {
    if constexpr (SWEEP[sweep.value].stage == stage) action(Sweep<sweep.value>(cursor, constants));
  }, Counted<SWEEPS>::Type{});
}

}  // namespace ok::detail
