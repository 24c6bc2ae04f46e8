// One step of a recurrence on the CPU, for LANES rows at once. Each lane is a row, so a sum along the row is plain
// vector additions. Every operand has been staged as Reals in scratch memory, where recurrence.py has placed it:
//
//   OK_OFFSETS   each slot's first vector: in its block's memory or, if it is SHARED, in the task's
//   OK_RECORD    the vectors of a step's record. After what is kept come OK_RECALLED costly values, and then rows of them.
//   OK_SEED      the type of the seed's halves
#pragma once

#include "cpu/accumulate.h"
#include "cpu/random.h"
#include "cpu/transposing.h"
#include "stage.h"

#ifdef OK_TARGET_IS_UNSET
#define OK_OFFSETS
#define OK_RECORD 0
#define OK_RECALLED 0
#define OK_SEED double
#endif

namespace ok {
namespace detail {

constexpr int OFFSETS[] = {OK_OFFSETS 0};
template <int slot>
constexpr int OFFSET = OFFSETS[slot < SLOTS ? slot : SLOTS];

// The vectors of one step of a SHARED operand, whose row lies along the lanes.
template <int slot>
constexpr int PITCH = (WIDTH_OF<slot> + LANES - 1) / LANES;

constexpr int whole(int width) { return width; }
template <int state>
constexpr int RECORDED = recorded_before(state, whole);
constexpr int RECORD = OK_RECORD, RECALLED = RECORDED<STATES> + KEPT, RECALLED_ROWS = RECALLED + OK_RECALLED;

constexpr int SHORT_ROW = 8;  // up to here, a row stays in registers, and its loops are unrolled
template <int slot>
constexpr bool IS_HELD = WIDTH_OF<slot> <= SHORT_ROW;

template <int slot>
constexpr bool IS_PREFETCHED = MODE<slot> == EACH ? WIDTH_OF<slot> == 1 : MODE<slot> == SHARED && WIDTH_OF<slot> > 1;

// The cache lines of an operand that will be staged next, in their order in memory. Each step of each block asks for
// one, so memory is never idle.
struct Ahead {
  const char *next, *end;  // in the present run of neighbouring lines
  i64 length, pitch;       // of a run, and from one to the next

  OK_METHOD void prefetch() {
    __builtin_prefetch(next, 0, 2);
    if ((next += 64) >= end) end += pitch, next = end - length;
  }
};

// What is the same for all the steps of a block of LANES rows in one chunk.
struct Context {
  F *block, *staged;  // the block's own memory, and that in which its EACH operands are staged
  F *shared, *records;
  int first_lane, lanes;
  char* const* arrays;
  const Launch& launch;
  const double* params;
  Chunk chunk;
  Ahead* ahead;  // for each slot; null if the sequence is one chunk
};

template <int count, class Action>
OK_FN void each_index(const Action& action) {
  if constexpr (count <= SHORT_ROW) {
    unrolled<count>([&](auto index) OK_INLINED { action(index.value); });
  } else {
    for (int index = 0; index < count; index++) action(index);
  }
}

class Step {
 public:
  OK_METHOD explicit Step(const Context& context) : context(context) {
    for (int number = 0; number < OK_PARAMS; number++) params[number] = Real(context.params[number]);
  }

  template <int number>
  OK_METHOD F input(At at = {}) const {
    if constexpr (MODE<number> == ABSENT) return default_of(number);
    return staged<number>(at);
  }

  template <int number>
  OK_METHOD F param() const { return num(params[number]); }

  template <int number>
  OK_METHOD Exact exact_param() const { return exact_num(context.params[number]); }

  OK_METHOD Exact position(At at) const { return exact_num(at.index); }

  template <int slot>
  OK_METHOD Key key() const {
    return {u32(exact_element((OK_SEED*)context.arrays[slot])), u32(exact_element((OK_SEED*)context.arrays[slot + 1]))};
  }

  template <int slot>
  OK_METHOD Exact row_number() const {
    const Strides& strides = context.launch.strides[slot];
    const i64 first = i64(context.arrays[slot]) + context.first_lane * strides.lane;
    return exact_range(first + (context.chunk.start + time) * strides.time, strides.lane);
  }

  template <int length, class Body>
  OK_LOOP void map(const Body& body) const {
    each_index<LENGTH<length>>([&](int index) OK_INLINED { element(body, index); });
  }

  // A long row has several sums in flight, since an addition must wait for the one before it.
  template <int length, class... Reducers, class Body>
  OK_LOOP Terms<sizeof...(Reducers)> reduce(const Body& body) const {
    using Totals = Accumulators<typename Counted<sizeof...(Reducers)>::Type, Reducers...>;
    constexpr int ways = sizeof...(Reducers) > 2 ? 2 : 4, grouped = LENGTH<length> > SHORT_ROW ? LENGTH<length> / ways * ways : 0;
    auto total = Totals::identity();
    if constexpr (grouped > 0) {
      auto b = total, c = total, d = total;
#pragma GCC unroll 1
      for (int index = 0; index < grouped; index += ways) {
        total = Totals::join(total, element(body, index));
        b = Totals::join(b, element(body, index + 1));
        if constexpr (ways == 4) c = Totals::join(c, element(body, index + 2));
        if constexpr (ways == 4) d = Totals::join(d, element(body, index + 3));
      }
      total = ways == 4 ? Totals::join(Totals::join(total, b), Totals::join(c, d)) : Totals::join(total, b);
    }
    each_index<LENGTH<length> - grouped>([&](int index) OK_INLINED {
      total = grouped + index ? Totals::join(total, element(body, grouped + index)) : element(body, 0);
    });
    return total;
  }

  // Moves to the chunk's nth step.
  OK_METHOD void seek(int nth) {
    time = context.chunk.index(nth);
    record = context.records + nth * RECORD;
  }

  template <int slot>
  OK_METHOD void prefetch() const {
    if (IS_PREFETCHED<slot> && context.ahead) context.ahead[slot].prefetch();
  }

  // Short rows move between their memory and their registers.
  template <int slot>
  OK_METHOD void hold() {
    if constexpr (IS_HELD<slot>) each_index<WIDTH_OF<slot>>([&](int index) { held[slot][index] = memory<slot>()[index]; });
  }

  template <int slot>
  OK_METHOD void release() {
    if constexpr (IS_HELD<slot>) each_index<WIDTH_OF<slot>>([&](int index) { memory<slot>()[index] = held[slot][index]; });
  }

  // The row that a slot carries from step to step, or within one.
  template <int slot>
  OK_METHOD F& cell(int index) {
    if constexpr (IS_HELD<slot>) return held[slot][WIDTH_OF<slot> == 1 ? 0 : index];
    return memory<slot>()[index];
  }

  template <int to, int from>
  OK_METHOD void copy_states() {
    if constexpr (to != from) {
      OK_EACH(STATES, 0, state, each_index<WIDTH_OF<FIRST + state>>([&](int index) {
        cell<to + state>(index) = cell<from + state>(index);
      }));
    }
  }

 protected:
  template <class Body>
  OK_FN auto element(const Body& body, int index) {
    const At at{index};
    return call(body, at);
  }

  // The vectors of a SHARED gradient come after its staged steps.
  template <int slot>
  OK_METHOD F* memory() const {
    return MODE<slot> == SHARED ? context.shared + OFFSET<slot> + CHUNK * PITCH<slot> : context.block + OFFSET<slot>;
  }

  // This step's row.
  template <int slot>
  OK_METHOD F* staged_row() const {
    if constexpr (MODE<slot> == SHARED) return context.shared + OFFSET<slot> + time * PITCH<slot>;
    return MODE<slot> == EACH ? context.staged + OFFSET<slot> + time * WIDTH_OF<slot> : context.block + OFFSET<slot>;
  }

  template <int slot>
  OK_METHOD F staged(At at) const {
    const int index = WIDTH_OF<slot> == 1 ? 0 : at.index;
    if (!at.is_covered) return num(0);
    return MODE<slot> == SHARED ? num(((const Real*)staged_row<slot>())[index]) : staged_row<slot>()[index];
  }

  const Context context;
  int time;
  F* record;
  Real params[OK_PARAMS + 1];
  F held[SLOTS + 1][WIDTH <= SHORT_ROW && WIDTH > 0 ? WIDTH : 1];
};

}  // namespace detail

// In the kernel of the gradient this is the replay, which records its states in place of giving results.
class Forward : public detail::Step {
 public:
  using Step::Step;

  template <int number>
  OK_METHOD F state(At at = {}) { return at.is_covered ? cell<detail::FIRST + number>(at.index) : num(0); }

  template <int number>
  OK_METHOD void set_state(At at, F value) {
    using namespace detail;
    cell<NEXT + number>(at.index) = value;
    if (IS_BACKWARD) record[RECORD + RECORDED<number> + at.index] = value;
  }

  template <int number>
  OK_METHOD void set_result(At at, F value) const {
    if (!detail::IS_BACKWARD) staged_row<detail::RESULT + number>()[at.index] = value;
  }

  template <int number>
  OK_METHOD void set_state(F value) { set_state<number>({}, value); }

  template <int number>
  OK_METHOD void set_result(F value) const { set_result<number>({}, value); }

  template <int number>
  OK_METHOD void keep(F value) const {
    if (detail::IS_BACKWARD) record[detail::RECORDED<detail::STATES> + number] = value;
  }

  template <int number>
  OK_METHOD F remember(F value) const {
    return detail::IS_BACKWARD ? record[detail::RECALLED + number] = value : value;
  }

  template <int number>
  OK_METHOD F remember(At at, F value) const {
    using namespace detail;
    return IS_BACKWARD ? record[RECALLED_ROWS + number * WIDTH + at.index] = value : value;
  }

  template <int input>
  OK_METHOD void require(B holds) {
    if (any(!holds & first_lanes(context.lanes))) bad = input;
  }

  int bad = -1;  // the op's input in which an index was out of range
};

class Backward : public detail::Step {
 public:
  using Step::Step;

  template <int number>
  OK_METHOD F state(At at = {}) const {
    using namespace detail;
    return at.is_covered ? record[RECORDED<number> + (WIDTH_OF<FIRST + number> == 1 ? 0 : at.index)] : num(0);
  }

  template <int number>
  OK_METHOD F kept() const { return record[detail::RECORDED<detail::STATES> + number]; }

  // The compiler drops the steps that compute the argument.
  template <int number>
  OK_METHOD F recall(F) const { return record[detail::RECALLED + number]; }

  template <int number>
  OK_METHOD F recall(At at, F) const { return record[detail::RECALLED_ROWS + number * detail::WIDTH + at.index]; }

  template <int number>
  OK_METHOD B has_grad() const { return truth(detail::MODE<detail::RESULT + number> != ABSENT); }

  template <int number>
  OK_METHOD F grad(At at = {}) const {
    if constexpr (detail::MODE<detail::RESULT + number> == ABSENT) return num(0);
    return staged<detail::RESULT + number>(at);
  }

  template <int number>
  OK_METHOD F state_grad(At at = {}) { return at.is_covered ? cell<detail::LAST + number>(at.index) : num(0); }

  template <int number>
  OK_METHOD void set_state_grad(At at, F value) { cell<detail::NEXT_GRAD + number>(at.index) = value; }

  template <int number>
  OK_METHOD void add_input_grad(At at, F value) {
    using namespace detail;
    constexpr int slot = INPUT_GRAD + number;
    if constexpr (IS_SUMMED<slot>) {
      cell<slot>(at.index) += value;
    } else if constexpr (MODE<slot> == SHARED) {
      cell<slot>(at.index) = value;
    } else if constexpr (MODE<slot> == EACH) {
      staged_row<slot>()[at.index] = value;
    }
  }

  template <int number>
  OK_METHOD void set_state_grad(F value) { set_state_grad<number>({}, value); }

  template <int number>
  OK_METHOD void add_input_grad(F value) { add_input_grad<number>({}, value); }

  template <int slot>
  OK_METHOD void clear() {
    if constexpr (IS_SUMMED<slot>) detail::each_index<detail::WIDTH_OF<slot>>([&](int index) { cell<slot>(index) = num(0); });
  }

  // After a step, adds its gradient in an input to what is staged.
  template <int slot>
  OK_METHOD void end_step() {
    using namespace detail;
    if constexpr (MODE<slot> == EACH && IS_SUMMED<slot>) *staged_row<slot>() = cell<slot>(0);
    if constexpr (MODE<slot> == SHARED) {
      constexpr int width = WIDTH_OF<slot>, rest = width % LANES;
      if (context.lanes < LANES) {
        const B is_row = first_lanes(context.lanes);
        each_index<width>([&](int index) { cell<slot>(index) = where(is_row, cell<slot>(index), num(0)); });
      }
      F* sums = staged_row<slot>();
#pragma GCC unroll 1
      for (int nth = 0; nth < width / LANES; nth++) sums[nth] += sum_each<LANES>(&cell<slot>(0) + nth * LANES);
      if constexpr (rest > 0) sums[width / LANES] += sum_each<rest>(&cell<slot>(width - rest));
    }
    if constexpr (MODE<slot> != FIXED) clear<slot>();
  }

  // A sum over time takes a chunk at once, and keeps its rounding errors. The totals lie after the chunk's sums.
  template <int slot>
  OK_METHOD void end_chunk() {
    using namespace detail;
    if constexpr (MODE<slot> == FIXED) {
      auto* totals = (Accumulator<Sum>*)(memory<slot>() + WIDTH_OF<slot>);
      each_index<WIDTH_OF<slot>>([&](int index) { totals[index].absorb(cell<slot>(index)); });
    }
  }

 private:
  // Whether the gradient adds up in its cell: over time, or along a row that the input is broadcast to.
  template <int slot>
  static constexpr bool IS_SUMMED = detail::MODE<slot> == FIXED || detail::IS_BROADCAST<slot>;
};

}  // namespace ok
