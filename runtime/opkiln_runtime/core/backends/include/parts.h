// Kernels that take or join parts of rows, on every target. jobs/sweeps.py explains the terms, and sets:
//
//   OK_SWEEPS    a SweepTable for each sweep
//   OK_STREAMS   a Stream for each, those of one sweep together
//   OK_PIECES    a Piece for each
//   OK_ACCESSES  the most accesses that a pass has
//
// Include the target's exact.h first.
#pragma once

namespace ok {
namespace detail {

enum Spacing { FIXED, DENSE, EVEN, ODD, STRIDED, BOUNDED };
constexpr int COVERS = -1, POSITION = -2;  // in place of a slot

struct SweepTable {
  int stage, first_stream, streams, first_piece, pieces;
};

struct Stream {
  int sweep, slot;
  Spacing spacing;
  int place;  // among a launch's numbers, of its bounds, offset and step, as far as it has them
};

struct Piece {
  int pass, accesses;
  int streams[OK_ACCESSES + 1];  // for each access. They count from 1, and 0 leads nowhere.
};

// Each table ends with a spare entry, so that none is empty.
constexpr SweepTable SWEEP[] = {OK_SWEEPS{}};
constexpr Stream STREAM[] = {OK_STREAMS{}};
constexpr Piece PIECE[] = {OK_PIECES{}};
constexpr int SWEEPS = sizeof SWEEP / sizeof *SWEEP - 1, STREAMS = sizeof STREAM / sizeof *STREAM - 1;

// Where each of a launch's numbers is. A sweep's length is at its own index.
template <int index>
constexpr int SIZE_AT = SWEEPS + index;
template <int stream>
constexpr int BOUNDS_AT = STREAM[stream].place;
template <int stream>
constexpr int OFFSET_AT = BOUNDS_AT<stream> + 2 * (STREAM[stream].spacing == BOUNDED);

template <int stream>
OK_FN i64 step_of(const i64* numbers) {
  constexpr Spacing spacing = STREAM[stream].spacing;
  if constexpr (spacing == STRIDED || spacing == BOUNDED) return numbers[OFFSET_AT<stream> + 1];
  return spacing == FIXED ? 0 : spacing == DENSE ? 1 : 2;
}

template <int first, class>
struct Shifted;
template <int first, int... places>
struct Shifted<first, Places<places...>> {
  using Type = Places<first + places...>;
};

template <int sweep>
using StreamsOf = typename Shifted<SWEEP[sweep].first_stream, typename Counted<SWEEP[sweep].streams>::Type>::Type;
template <int sweep>
using PiecesOf = typename Shifted<SWEEP[sweep].first_piece, typename Counted<SWEEP[sweep].pieces>::Type>::Type;
template <int piece>
using AccessesOf = typename Counted<PIECE[piece].accesses>::Type;

template <int index, class First, class... Rest>
OK_FN const auto& nth(const First& first, const Rest&... rest) {
  if constexpr (index == 0) {
    return first;
  } else {
    return nth<index - 1>(rest...);
  }
}

}  // namespace detail

// What the body of a pass sees. The target fills in what is in range before the body runs, and stores from it
// afterwards.
struct Part {
  F values[OK_ACCESSES + 1];
  Exact wholes[OK_ACCESSES + 1];
  B is_covered[OK_ACCESSES + 1];

  template <int access>
  OK_METHOD F load() const {
    return values[access];
  }
  template <int access>
  OK_METHOD Exact exact_position() const {
    return wholes[access];
  }
  template <int access>
  OK_METHOD B covers() const {
    return is_covered[access];
  }
  template <int access>
  OK_METHOD void store(F value) {
    values[access] = value;
  }
  template <int access>
  OK_METHOD void store(Exact value) {
    wholes[access] = value;
  }
};

// One term of a scatter, and the position to which it is added.
struct Term {
  F value;
  Exact position;
};

// The row of an operand that is absent or does not vary along it.
struct Repeated {
  F value;
  Exact whole;
};

OK_FN F element(Repeated row, Exact, Exact) { return row.value; }
OK_FN Exact exact_element(Repeated row, Exact, Exact) { return row.whole; }

}  // namespace ok
