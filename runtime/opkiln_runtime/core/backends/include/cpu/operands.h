// The operands for which a CPU kernel is being compiled, and where they are. The runtime sets these macros:
//
//   OK_OPERANDS   an Operand<type, mode> for each operand, the first OK_READS of which are read
//   OK_PARAMS     the number of scalar params
//   OK_PASSES     the number of passes over a row. OK_TERMS is the most reductions that one of them makes, and
//                 OK_KEEPS the number of values that they keep for each other.
//   OK_ACROSS     0: vectors run along a row. 1: each lane is a row of its own, which suits short rows.
//   OK_RUN_AXES   the axes of a row before its last. Along the last lies a run, and there is a run for each index.
//                 Across, it is 0 or 1, and each lane is a run. The runs of neighbouring rows are then interleaved
//                 in memory, as the channels of an image are when they come last.
#pragma once

#include "cpu/accumulate.h"
#include "cpu/random.h"

namespace ok {

enum Mode {
  ABSENT,  // reads as 0, and is not written
  VECTOR,  // contiguous in the vectors' direction
  SPLAT,   // constant in that direction or, if runs are interleaved, along a run
  ADD,     // a result that is summed over the tile's rows (or, across, over its groups of LANES rows)
  TOTAL,   // a result that is summed along each row
};

template <class T, Mode how>
struct Operand {
  using Element = T;
  static constexpr Mode mode = how;
};

namespace detail {

template <class... Types>
constexpr int COUNT = sizeof...(Types);
constexpr int OPERANDS = COUNT<OK_OPERANDS>;
using AllPlaces = Counted<OPERANDS>::Type;

template <int slot>
using OperandAt = typename TypeAt<slot, Operand<float, ABSENT>, OK_OPERANDS>::Type;
template <int slot>
using Element = typename OperandAt<slot>::Element;
template <int slot>
constexpr Mode MODE = OperandAt<slot>::mode;

template <class T>
constexpr bool HAS_MEMORY = true;
template <>
constexpr inline bool HAS_MEMORY<Numbering> = false;

constexpr bool ACROSS = OK_ACROSS;
constexpr int RUN_AXES = OK_RUN_AXES;
constexpr bool INTERLEAVED = ACROSS && RUN_AXES;
constexpr int STRIDE = ACROSS ? 1 : LANES;  // positions in a row that one vector covers
constexpr int WAYS = 4;                     // vectors in flight: one polynomial is a chain of dependent steps
constexpr int BLOCK = 8 * WAYS * STRIDE;    // positions that are summed plainly
constexpr int MOST_KEPT = 2;

// How many positions ahead interleaved runs are fetched. Narrower elements need more to hide memory's latency.
template <int slot>
constexpr int AHEAD = BLOCK * 4 / sizeof(Element<slot>);

#ifdef OK_SWEEPS
constexpr bool IS_ALONG = false;
#else
constexpr bool IS_ALONG = !ACROSS;
#endif

// Threads can share a row that is one run, a segment each. tiling.py knows this length too.
constexpr bool HAS_SEGMENTS = IS_ALONG && !RUN_AXES;
constexpr i64 SEGMENT = 16384;

// A reduction ends in a long chain of dependent steps. So each pass takes a bundle of rows, one after another, and
// the steps between passes have a lane for each. A bundle fits the first-level cache; tiling.py knows its size too.
constexpr bool BUNDLED = IS_ALONG && OK_TERMS > 0;
constexpr i64 BUNDLE = 2048;

// With AVX-512 a mask costs nothing. Elsewhere a branch around it is cheaper.
template <class T>
OK_FN F load_some(const T* from, int count) {
#if OK_AVX512
  if (!__builtin_constant_p(count)) return load(from, count);
#endif
  return count == LANES ? load(from) : load(from, count);
}

template <class T>
OK_FN void store_some(T* to, F value, int count) {
#if OK_AVX512
  if (!__builtin_constant_p(count)) return store(to, value, count);
#endif
  count == LANES ? store(to, value) : store(to, value, count);
}

// Where the current row's operands are.
struct Cursor {
  char *data[OPERANDS], *row_data[OPERANDS];  // of the current run, and of the first row's first
  i64 step[OPERANDS];
  F splat[OPERANDS];
  F* scratch;
  const i64* numbers;
  i64 length, row_width, kept_pitch;  // `length` is that of a run, or of the tile's part of the row
  i64 runs, run_start, numbering_step;  // `run_start` is the position at which that starts
  int rows;     // that the steps between passes have in their lanes
  int lanes;    // across: those in use in a pass
  Bits owners;  // the row that each lane of a pass belongs to
  F lane_runs;  // interleaved: and its run
  bool first, stream;

  template <int slot>
  OK_METHOD Element<slot>* address(i64 position) const {
    return (Element<slot>*)(data[slot] + position * (ACROSS ? step[slot] : i64(sizeof(Element<slot>))));
  }
  OK_METHOD i64 position(i64 index) const { return ACROSS ? index : run_start + index; }
  OK_METHOD i64 width() const { return RUN_AXES ? runs * length : row_width; }
  OK_METHOD F* kept(int nth, i64 position) const { return scratch + nth * kept_pitch + u64(position) / STRIDE; }
};

}  // namespace detail

}  // namespace ok
