// Runs one step of a job: a kernel over a grid of tiles. tiling.py fills these structs.
#pragma once

#include "cpu/tile.h"
#include "threads.h"

namespace steps {

struct Operand {
  i64 slot;  // -1 if absent
  i64 item_size;     // 0 for the numbering, which has no memory
  i64 length;        // of its rows, if that is not the tile's width
  i64 line, item;    // its steps in memory, in bytes
  i64 stage, pitch;  // where in the scratch memory a contiguous copy goes (-1 for none), and its line step
  i64 streams;       // whether the kernel stores whole vectors straight into it
};

// Followed by its operands, the grid's shape, each operand's steps over the grid, and the kernel's numbers.
// The grid's first `run_axes` lie within a row, and its last two count blocks of rows and of columns.
struct Step {
  i64 operand_count, read_count, rank, run_axes, number_count, tiles, threads, scratch_bytes;
  i64 rows, width, tile_rows, tile_width, across, stream, only_pass;
  ok::TileKernel* kernel;
  ok::BlockCopy* copy;  // null if no operand is staged

  const Operand* operands() const { return (const Operand*)(this + 1); }
  const i64* grid() const { return (const i64*)(operands() + operand_count); }
  const i64* grid_steps(i64 operand) const { return grid() + rank * (1 + operand); }
  const i64* numbers() const { return grid_steps(operand_count); }
  const Step* next() const { return (const Step*)(numbers() + number_count); }
};

struct Run {
  const Step* step;
  char* const* slots;
  const double* params;
  char* scratch;
  bool stream;
  int bad;
};

inline void run_tile(void* context, i64 number, int thread) {
  Run& run = *(Run*)context;
  const Step& step = *run.step;
  const Operand* operands = step.operands();
  i64* index = ON_STACK(i64, step.rank);
  for (i64 axis = step.rank - 1; axis >= step.run_axes; axis--) {
    const i64 size = step.grid()[axis];
    index[axis] = number < size ? number : number % size;
    number = number < size ? 0 : number / size;
  }
  char **homes = ON_STACK(char*, step.operand_count), **data = ON_STACK(char*, step.operand_count);
  i64* lines = ON_STACK(i64, step.operand_count);
  char* scratch = run.scratch + thread * step.scratch_bytes;
  const i64 rows = lesser(step.tile_rows, step.rows - index[step.rank - 2] * step.tile_rows);
  const i64 column = index[step.rank - 1] * step.tile_width, width = lesser(step.tile_width, step.width - column);
  ok::Tile tile = {rows, width, column, step.width, data, lines, run.params, step.numbers(), scratch, run.stream,
                   int(step.only_pass)};

  i64 runs = 1;
  for (i64 axis = 0; axis < step.run_axes; axis++) runs *= step.grid()[axis];

  // The copy has a line for each run of each row. They move in blocks of evenly spaced lines.
  auto transfer = [&](i64 place) {
    const Operand& operand = operands[place];
    const i64 *steps = step.grid_steps(place), last = step.run_axes - 1;
    const i64 all = runs * (!operand.line ? 1 : step.across ? width : rows);
    const i64 line = last < 0 ? operand.line : steps[last];
    const i64 block = last < 0 || (last == 0 && operand.line == runs * line) ? all : step.grid()[last];
    const i64 items = operand.length ? operand.length : step.across ? rows : width;
    for (i64 first = 0; first < all; first += block) {
      ok::Layout home = {homes[place] + first / runs * operand.line, line, operand.item};
      for (i64 axis = last, rest = first; axis >= 0; rest /= step.grid()[axis--]) {
        home.data += rest % step.grid()[axis] * steps[axis];
      }
      const ok::Layout stage = {data[place] + first * operand.pitch, operand.pitch, operand.item_size};
      const bool reads = place < step.read_count;
      step.copy(operand.item_size, reads ? stage : home, reads ? home : stage, block, items);
    }
  };
  for (i64 place = 0; place < step.operand_count; place++) {
    const Operand& operand = operands[place];
    if (operand.slot < 0) continue;
    homes[place] = operand.item_size ? run.slots[operand.slot] : nullptr;
    for (i64 axis = step.run_axes; axis < step.rank; axis++) homes[place] += index[axis] * step.grid_steps(place)[axis];
    data[place] = operand.stage < 0 ? homes[place] : scratch + operand.stage;
    lines[place] = operand.stage < 0 ? operand.line : operand.line ? operand.pitch * runs : 0;
    if (operand.stage >= 0 && place < step.read_count) transfer(place);
    if (operand.streams && (size_t(data[place]) | (rows > 1 ? lines[place] : 0)) % 64) tile.stream = false;
  }
  const int bad = step.kernel(&tile);
  if (bad >= 0) __atomic_store_n(&run.bad, bad, __ATOMIC_RELAXED);
  for (i64 place = step.read_count; place < step.operand_count; place++) {
    if (operands[place].slot >= 0 && operands[place].stage >= 0) transfer(place);
  }
}

}  // namespace steps
