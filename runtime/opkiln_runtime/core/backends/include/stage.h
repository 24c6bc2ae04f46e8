// What a recurrence's kernel is compiled for, and what a launch tells it, on every target. The generated `forward`
// and `backward` are one step for one row. jobs/scans.py lays out the operands, and sets these macros:
//
//   OK_BACKWARD   whether this is the kernel of the gradient
//   OK_INPUTS, OK_STATES, OK_RESULTS, OK_PARAMS   how many the stage has of each
//   OK_KEPT       the reductions that the replay of a step keeps for its backward
//   OK_OPERANDS   an Operand for each slot
//   OK_DEFAULTS   the value of each input and state that is not given
//   OK_WIDTH      the length of the row. OK_LENGTHS has that of each pass, and OK_WINDOWS the parts of rows.
//   OK_AXES       the most axes that a launch may have beside time, the row and the lanes
//   OK_CHUNK      the steps from one checkpoint to the next
#pragma once

#include "maths.h"
#include "terms.h"

#ifndef OK_OPERANDS  // so that a source compiles with no variant named
#define OK_BACKWARD 0
#define OK_INPUTS 0
#define OK_STATES 0
#define OK_RESULTS 0
#define OK_PARAMS 0
#define OK_KEPT 0
#define OK_OPERANDS
#define OK_DEFAULTS
#define OK_WIDTH 1
#define OK_LENGTHS
#define OK_WINDOWS
#define OK_AXES 1
#define OK_CHUNK 1
#define OK_TARGET_IS_UNSET
#endif

namespace ok {

enum Mode {
  ABSENT,  // an input that has its default, or a gradient that is neither given nor wanted
  FIXED,   // the same at every step: a state, or an input with no time. Each lane has a row of it.
  EACH,    // each lane has its own at each step
  SHARED,  // the lanes share one at each step, so its gradient is summed over them
  SCALAR,  // a half of the seed
  NUMBERING,  // has no memory: its addresses number the rows
};

struct Operand {
  Mode mode = ABSENT;
  int width = 1;  // of its row, which is 1 if that is broadcast
  bool has_row = false;
};

struct Window {
  int start, step, size, whole;
};

namespace detail {

constexpr bool IS_BACKWARD = OK_BACKWARD;
constexpr int INPUTS = OK_INPUTS, STATES = OK_STATES, RESULTS = OK_RESULTS, KEPT = OK_KEPT;
constexpr int WIDTH = OK_WIDTH, CHUNK = OK_CHUNK;

// Where each group of slots starts. A backward reads gradients at RESULT and LAST, and only it has the last two.
constexpr int FIRST = INPUTS, RESULT = FIRST + STATES, LAST = RESULT + RESULTS, CHECKPOINT = LAST + STATES;
constexpr int INPUT_GRAD = CHECKPOINT + STATES, FIRST_GRAD = INPUT_GRAD + INPUTS;
constexpr int SLOTS = IS_BACKWARD ? FIRST_GRAD + STATES : INPUT_GRAD;

// Each list ends in a comma.
constexpr Operand OPERANDS[] = {OK_OPERANDS{}};
constexpr Window WINDOWS[] = {OK_WINDOWS{}};
constexpr int LENGTHS[] = {OK_LENGTHS 0};

template <int slot>
constexpr Mode MODE = OPERANDS[slot < SLOTS ? slot : SLOTS].mode;
template <int slot>
constexpr int WIDTH_OF = OPERANDS[slot < SLOTS ? slot : SLOTS].width;
template <int slot>
constexpr bool HAS_ROW = OPERANDS[slot < SLOTS ? slot : SLOTS].has_row;
// Whether it has a row of length 1 at each step, so that its gradient is summed along the row.
template <int slot>
constexpr bool IS_BROADCAST = (MODE<slot> == EACH || MODE<slot> == SHARED) && HAS_ROW<slot> && WIDTH_OF<slot> == 1;

// A step that moves elements along the row cannot overwrite a state while it reads that.
constexpr bool HAS_PARTS = sizeof(WINDOWS) > sizeof(Window);
constexpr int NEXT = HAS_PARTS ? CHECKPOINT : FIRST, NEXT_GRAD = HAS_PARTS ? FIRST_GRAD : LAST;

OK_FN F default_of(int slot) {
  const double values[] = {OK_DEFAULTS 0};
  return num(values[slot]);
}

template <int number>
struct Number {
  static constexpr int value = number;
};

template <int first, class Action, int... numbers>
OK_FN void each_of(const Action& action, Places<numbers...>) {
  (action(Number<first + numbers>{}), ...);
}

// Calls `action` with `count` numbers, each in its argument's type.
template <int count, int first = 0, class Action>
OK_FN void unrolled(const Action& action) {
  each_of<first>(action, typename Counted<count>::Type{});
}

// Runs a statement with the constant `name` at each of `count` numbers from `first` on.
#define OK_EACH(count, first, name, ...)                  \
  unrolled<count, first>([&](auto number_) OK_INLINED { \
    constexpr int name = decltype(number_)::value;        \
    __VA_ARGS__;                                          \
  })

// An operand's, in bytes. At CHECKPOINT, `time` leads to the next checkpoint.
struct Strides {
  i64 start, time, row, lane;
  i64 slab, outer[OK_AXES];  // from task to task
};

// A task takes `slab` neighbouring rows, a lane each, through the whole sequence.
struct Launch {
  i64 steps, reverse;
  i64 lanes, slab, slabs;
  i64 sizes[OK_AXES];
  Strides strides[SLOTS + !SLOTS];
};

struct Task {
  i64 slab, outer[OK_AXES];
  int lanes;

  OK_METHOD Task(const Launch& launch, u64 number) {
    slab = number % launch.slabs, number /= launch.slabs;
    for (int axis = 0; axis < OK_AXES; axis++) outer[axis] = number % launch.sizes[axis], number /= launch.sizes[axis];
    const i64 left = launch.lanes - slab * launch.slab;
    lanes = int(left < launch.slab ? left : launch.slab);
  }

  OK_METHOD i64 offset(const Strides& strides) const {
    i64 bytes = strides.start + slab * strides.slab;
    for (int axis = 0; axis < OK_AXES; axis++) bytes += outer[axis] * strides.outer[axis];
    return bytes;
  }
};

// The steps between two checkpoints. Chunks are numbered in the order in which the forward runs them.
struct Chunk {
  i64 start;  // the least index along time
  int steps;
  bool reverse;

  OK_METHOD Chunk(const Launch& launch, i64 number) : reverse(launch.reverse) {
    const i64 left = launch.steps - number * CHUNK;
    steps = int(left < CHUNK ? left : CHUNK);
    start = reverse ? left - steps : number * CHUNK;
  }

  // How far from `start` its nth step lies.
  OK_METHOD int index(int nth) const { return reverse ? steps - 1 - nth : nth; }
};

OK_FN i64 count_chunks(const Launch& launch) { return (launch.steps + CHUNK - 1) / CHUNK; }

// The replay of a chunk leaves a record of each step: the states before it, and then what it keeps. A row of
// `width` elements takes `size(width)` places there.
constexpr int recorded_before(int state, int size(int)) {
  int places = 0;
  for (int earlier = 0; earlier < state; earlier++) places += size(OPERANDS[FIRST + earlier].width);
  return places;
}

}  // namespace detail

template <int number>
constexpr int LENGTH = detail::LENGTHS[number];

// An element of a row. A slice leads from it to an element of another row, and a join may lead to none.
struct At {
  int index = 0;
  bool is_covered = true;

  template <int number>
  OK_METHOD At take() const {
    constexpr Window part = detail::WINDOWS[number];
    return {part.start + (part.size == 1 ? 0 : part.step * index), is_covered};
  }

  template <int number>
  OK_METHOD At put() const {
    constexpr Window part = detail::WINDOWS[number];
    const int offset = (part.whole == 1 ? 0 : index) - part.start;
    const bool is_inside = offset >= 0 && offset % part.step == 0 && offset / part.step < part.size;
    return {offset / part.step, is_covered && is_inside};
  }
};

}  // namespace ok
