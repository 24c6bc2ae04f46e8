// Kernels that take or join parts of rows, on every target. jobs/sweeps.py explains the terms, and sets:
//
//   OK_SWEEPS    the stage of each sweep
//   OK_STREAMS   a Stream for each, those of one sweep together
//   OK_PIECES    a Piece for each
//   OK_ACCESSES  the most accesses that a pass has
//
// Include the target's exact.h first.
#pragma once

namespace ok {
namespace detail {

enum Spacing { FIXED, DENSE, EVEN, ODD, STRIDED };
constexpr int COVERS = -1, POSITION = -2;  // in place of a slot

struct Stream {
  int sweep, slot;
  Spacing spacing;
};

struct Piece {
  int sweep, pass;
  int streams[OK_ACCESSES + 1];  // for each access. They count from 1, and 0 leads nowhere.
};

// Each table ends with an entry that belongs to no sweep, so that none is empty.
constexpr int STAGE_OF[] = {OK_SWEEPS - 1};
constexpr Stream STREAM[] = {OK_STREAMS{-1, 0, FIXED}};
constexpr Piece PIECE[] = {OK_PIECES{-1, 0, {}}};
constexpr int SWEEPS = sizeof STAGE_OF / sizeof(int) - 1, STREAMS = sizeof STREAM / sizeof(Stream) - 1,
              PIECES = sizeof PIECE / sizeof(Piece) - 1;

// Where each of a launch's numbers is. A sweep's length is at its own index.
template <int stream>
constexpr int OFFSET_AT = SWEEPS + 2 * stream;
template <int stream>
constexpr int STEP_AT = OFFSET_AT<stream> + 1;
template <int index>
constexpr int SIZE_AT = OFFSET_AT<STREAMS> + index;

template <int index, class First, class... Rest>
OK_FN const auto& nth(const First& first, const Rest&... rest) {
  if constexpr (index == 0) {
    return first;
  } else {
    return nth<index - 1>(rest...);
  }
}

}  // namespace detail

// What the body of a pass sees. The target fills it before the body runs, and stores from it afterwards.
struct Part {
  F values[OK_ACCESSES + 1];
  Exact wholes[OK_ACCESSES + 1];
  bool is_covered[OK_ACCESSES + 1];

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
    return truth(is_covered[access]);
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

}  // namespace ok
