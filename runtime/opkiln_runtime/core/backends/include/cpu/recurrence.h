// The loops of a recurrence on the CPU. A task has a slab of rows, in blocks of LANES, and takes it through the
// sequence a chunk at a time: it stages the chunk's operands, runs the steps for one block after another, and writes
// the results. So a block's state stays in registers or the first cache. Meanwhile it prefetches the next chunk.
//
// The backward takes the chunks in reverse. For each block it replays the chunk from its checkpoint, and then runs
// the gradient's steps on that record.
//
// Scratch memory has OK_SHARED vectors for what the lanes share, then the records, and OK_BLOCK for each block.
#pragma once

#define OK_METHOD inline __attribute__((always_inline))
#define OK_LOOP OK_METHOD __attribute__((flatten))
#define OK_INLINED __attribute__((always_inline))
#define OK_KERNEL static inline __attribute__((always_inline, flatten)) void

#include "cpu/staging.h"
#include "maths.h"
#include "cpu/step.h"
#include "cpu/tile.h"

#ifndef OK_TARGET_IS_UNSET

namespace ok {

OK_KERNEL forward(Forward& step);
OK_KERNEL backward(Backward& step);

namespace detail {

constexpr int GROUP = 64;  // lanes that are staged together for a whole chunk

// How a slot's array is staged. The function is null if the call has no array there.
struct Mover {
  Stager* stager;
  i64 streams;
};

// A state that decays would pass through the subnormals, on which many processors take a hundred times as long.
class FlushingToZero {
#if OK_NEON
  static u64 get() {
    u64 mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(u64 mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
  static constexpr u64 FLUSH = 1 << 24;
#else
  static u64 get() { return __builtin_ia32_stmxcsr(); }
  static void set(u64 mode) { __builtin_ia32_ldmxcsr(u32(mode)); }
  static constexpr u64 FLUSH = 1 << 15;
#endif
  const u64 usual = get();

 public:
  FlushingToZero() { set(STATES ? usual | FLUSH : usual); }
  ~FlushingToZero() { set(usual); }
};

OK_FN int run_forward(const Context& context) {
  Forward step(context);
  OK_EACH(STATES, FIRST, slot, step.hold<slot>());
  if constexpr (IS_BACKWARD) {
    OK_EACH(STATES, 0, state, each_index<WIDTH_OF<FIRST + state>>([&](int index) {
      context.records[RECORDED<state> + index] = step.cell<FIRST + state>(index);
    }));
  }
  for (int nth = 0, steps = context.chunk.steps; nth < steps; nth++) {
    step.seek(nth);
    OK_EACH(INPUTS, 0, slot, step.prefetch<slot>());
    if constexpr (!IS_BACKWARD) OK_EACH(RESULTS, RESULT, slot, step.prefetch<slot>());
    forward(step);
    step.copy_states<FIRST, NEXT>();
  }
  if constexpr (!IS_BACKWARD) OK_EACH(STATES, FIRST, slot, step.release<slot>());
  return step.bad;
}

#if OK_BACKWARD
OK_FN void run_backward(const Context& context) {
  Backward step(context);
  OK_EACH(STATES, LAST, slot, step.hold<slot>());
  OK_EACH(INPUTS, INPUT_GRAD, slot, step.clear<slot>());
  for (int nth = context.chunk.steps; nth--;) {
    step.seek(nth);
    OK_EACH(RESULTS, RESULT, slot, step.prefetch<slot>());
    OK_EACH(INPUTS, INPUT_GRAD, slot, step.prefetch<slot>());
    backward(step);
    step.copy_states<LAST, NEXT_GRAD>();
    OK_EACH(INPUTS, INPUT_GRAD, slot, step.end_step<slot>());
  }
  OK_EACH(INPUTS, INPUT_GRAD, slot, step.end_chunk<slot>());
  OK_EACH(STATES, LAST, slot, step.release<slot>());
}
#endif

// One chunk for a group of blocks. It is not inlined, so that no arithmetic moves across the change of mode.
static __attribute__((noinline, flatten)) int run_blocks(Context context, int rows) {
  int bad = -1;
  for (; context.first_lane < rows; context.first_lane += LANES, context.block += OK_BLOCK, context.staged += OK_BLOCK) {
    context.lanes = rows - context.first_lane < LANES ? rows - context.first_lane : LANES;
    if (const int input = run_forward(context); input >= 0) bad = input;
#if OK_BACKWARD
    run_backward(context);
#endif
  }
  return bad;
}

class Slab {
 public:
  // The tile's numbers are the Launch, and then a Mover for each slot.
  explicit Slab(const Tile& tile)
      : launch(*(const Launch*)tile.numbers), movers((const Mover*)(&launch + 1)), params(tile.params) {
    const Task task(launch, tile.column);
    lanes = task.lanes;
    for (int slot = 0; slot < SLOTS; slot++) {
      arrays[slot] = (is_given(slot) ? tile.data[slot] : nullptr) + task.offset(launch.strides[slot]);
    }
    shared = (F*)tile.scratch, records = shared + OK_SHARED, blocks = records + (IS_BACKWARD ? (CHUNK + 1) * RECORD : 0);
    OK_EACH(INPUTS, 0, slot, if constexpr (MODE<slot> == FIXED) move_rows(slot, slot));
  }

#if !OK_BACKWARD
  int run() {
    load_states(0);
    for (i64 number = 0, chunks = count_chunks(launch); number < chunks; number++) {
      const Chunk chunk(launch, number);
      run_chunk(chunk);
      for (int state = 0; state < STATES && chunk.steps == CHUNK; state++) move_rows(CHECKPOINT + state, FIRST + state, number);
    }
    for (int state = 0; state < STATES; state++) move_rows(LAST + state, FIRST + state);
    return bad;
  }
#else
  int run() {
    for (int slot = LAST; slot < LAST + STATES; slot++) is_given(slot) ? move_rows(slot, slot) : fill(slot, OPERANDS[slot].width, num(0));
    OK_EACH(INPUTS, INPUT_GRAD, slot, if constexpr (MODE<slot> == FIXED) fill(slot, 3 * WIDTH_OF<slot>, num(0)));
    for (i64 number = count_chunks(launch); number--;) {
      const Chunk chunk(launch, number);
      load_states(number);
      run_chunk(chunk);
    }
    OK_EACH(INPUTS, INPUT_GRAD, slot, if constexpr (MODE<slot> == FIXED) store_totals(slot));
    for (int state = 0; state < STATES; state++) move_rows(FIRST_GRAD + state, LAST + state);
    return -1;
  }
#endif

 private:
  static constexpr int WRITTEN = IS_BACKWARD ? INPUT_GRAD : RESULT;  // the first such slot

  // What each lane has for itself is staged for a few blocks at a time, in memory that stays in the first cache.
  void run_chunk(const Chunk& chunk) {
    Ahead lines[SLOTS], *const ahead = launch.steps > CHUNK ? lines : nullptr;
    OK_EACH(SLOTS, 0, slot, if (IS_PREFETCHED<slot> && ahead) ahead[slot] = look_ahead<slot>(chunk));
    OK_EACH(WRITTEN, 0, slot, if constexpr (MODE<slot> == SHARED) move_shared<slot>(chunk));
    OK_EACH(SLOTS - WRITTEN, WRITTEN, slot, if constexpr (MODE<slot> == SHARED) {
      for (int nth = 0; nth < chunk.steps * PITCH<slot>; nth++) shared[OFFSET<slot> + nth] = num(0);
    });
    const int group = GROUP * (CHUNK / chunk.steps);
    for (int first = 0; first < lanes; first += group) {
      const int end = first + group < lanes ? first + group : lanes;
      OK_EACH(WRITTEN, 0, slot, if constexpr (MODE<slot> == EACH) move_steps<slot>(chunk, first, end));
      {
        const FlushingToZero mode;
        const int input = run_blocks({block_of(first), blocks, shared, records, first, 0, arrays, launch, params, chunk, ahead}, end);
        if (input >= 0) bad = input;
      }
      OK_EACH(SLOTS - WRITTEN, WRITTEN, slot, if constexpr (MODE<slot> == EACH) move_steps<slot>(chunk, first, end));
    }
    OK_EACH(SLOTS - WRITTEN, WRITTEN, slot, if constexpr (MODE<slot> == SHARED) move_shared<slot>(chunk));
  }

  // The next chunk's part of an operand. Its runs lie along time or else along its other axis, whichever is denser.
  template <int slot>
  Ahead look_ahead(const Chunk& chunk) const {
    const Strides& strides = launch.strides[slot];
    if (!is_given(slot) || movers[slot].streams) return {(const char*)shared, (const char*)shared + 64, 64, 0};
    const i64 other = MODE<slot> == SHARED ? strides.row : strides.lane, count = MODE<slot> == SHARED ? WIDTH_OF<slot> : lanes;
    const char* first = arrays[slot] + (chunk.start + (chunk.reverse != IS_BACKWARD ? -CHUNK : CHUNK)) * strides.time;
    const i64 length = strides.time < other ? CHUNK * strides.time : count * other;
    return {first, first + length, length, strides.time < other ? other : strides.time};
  }

  bool is_given(int slot) const { return movers[slot].stager; }

  void move(int slot, Block block) const {
    block.streams = movers[slot].streams;
    movers[slot].stager(block);
  }

  F* block_of(int lane) const { return blocks + lane / LANES * OK_BLOCK; }

  // The states before a chunk.
  void load_states(i64 chunk) const {
    for (int slot = FIRST; slot < FIRST + STATES; slot++) {
      if (chunk) move_rows(slot - FIRST + CHECKPOINT, slot, chunk - 1);
      else if (is_given(slot)) move_rows(slot, slot);
      else fill(slot, OPERANDS[slot].width, default_of(slot));
    }
  }

  void fill(int slot, int count, F value) const {
    for (int lane = 0; lane < lanes; lane += LANES) {
      for (int index = 0; index < count; index++) block_of(lane)[OFFSETS[slot] + index] = value;
    }
  }

  void store_totals(int slot) const {
    for (int lane = 0, width = OPERANDS[slot].width; lane < lanes; lane += LANES) {
      F* row = block_of(lane) + OFFSETS[slot];
      for (int index = 0; index < width; index++) row[index] = ((const Accumulator<Sum>*)(row + width))[index].lanes();
    }
    move_rows(slot, slot);
  }

  // Stages a row for each lane, to or from the memory of the slot `home`.
  void move_rows(int slot, int home, i64 time = 0) const {
    if (!is_given(slot)) return;
    const Strides& strides = launch.strides[slot];
    F* vectors = blocks + OFFSETS[home];
    move(slot, {arrays[slot] + time * strides.time, strides.row, strides.lane, vectors, 1, OK_BLOCK, OPERANDS[slot].width, lanes});
  }

  template <int slot>
  void move_shared(const Chunk& chunk) const {
    const Strides& strides = launch.strides[slot];
    char* array = arrays[slot] + chunk.start * strides.time;
    move(slot, {array, strides.time, strides.row, shared + OFFSET<slot>, PITCH<slot>, 1, chunk.steps, WIDTH_OF<slot>});
  }

  // For the lanes from `first` to `end`.
  template <int slot>
  void move_steps(const Chunk& chunk, int first, int end) const {
    if (!is_given(slot)) return;
    constexpr int width = WIDTH_OF<slot>;
    const Strides& strides = launch.strides[slot];
    char* array = arrays[slot] + chunk.start * strides.time + first * strides.lane;
    F* vectors = blocks + OFFSET<slot>;
    if constexpr (width == 1) return move(slot, {array, strides.time, strides.lane, vectors, 1, OK_BLOCK, chunk.steps, end - first});
    for (int nth = 0; nth < chunk.steps; nth++) {
      move(slot, {array + nth * strides.time, strides.row, strides.lane, vectors + nth * width, 1, OK_BLOCK, width, end - first});
    }
  }

  const Launch& launch;
  const Mover* movers;
  const double* params;
  char* arrays[SLOTS];
  F *shared, *records, *blocks;
  int lanes, bad = -1;
};

}  // namespace detail
}  // namespace ok

extern "C" __attribute__((visibility("default"))) int opkiln_kernel(const ok::Tile* tile) {
  const int bad = ok::detail::Slab(*tile).run();
  ok::stream_fence();
  return bad;
}

#endif
