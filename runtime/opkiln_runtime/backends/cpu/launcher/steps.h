// Runs one step of a job: a kernel over a grid of tiles. tiling.py fills these structs.
#pragma once

#include "cpu/tile.h"
#include "threads.h"

namespace steps {

struct Operand {
  i64 slot;  // -1 if absent
  i64 item_size;
  i64 line, item;    // its steps in memory, in bytes
  i64 stage, pitch;  // where in the scratch memory a contiguous copy goes (-1 for none), and its line step
  i64 streams;       // whether the kernel stores whole vectors straight into it
};

// Followed by its operands, the grid's shape and each operand's steps over the grid. The grid's last two
// axes count blocks of rows and of columns.
struct Step {
  i64 operand_count, read_count, rank, tiles, threads, scratch_bytes;
  i64 rows, width, tile_rows, tile_width, across, stream;
  ok::TileKernel* kernel;
  ok::BlockCopy* copy;  // null if no operand is staged

  const Operand* operands() const { return (const Operand*)(this + 1); }
  const i64* grid() const { return (const i64*)(operands() + operand_count); }
  const i64* grid_steps(i64 operand) const { return grid() + rank * (1 + operand); }
  const Step* next() const { return (const Step*)grid_steps(operand_count); }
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
  for (i64 axis = step.rank - 1; axis >= 0; axis--) {
    const i64 size = step.grid()[axis];
    index[axis] = number < size ? number : number % size;
    number = number < size ? 0 : number / size;
  }
  char **homes = ON_STACK(char*, step.operand_count), **data = ON_STACK(char*, step.operand_count);
  i64* lines = ON_STACK(i64, step.operand_count);
  char* scratch = run.scratch + thread * step.scratch_bytes;
  const i64 rows = lesser(step.tile_rows, step.rows - index[step.rank - 2] * step.tile_rows);
  const i64 width = lesser(step.tile_width, step.width - index[step.rank - 1] * step.tile_width);
  ok::Tile tile = {rows, width, data, lines, run.params, scratch, run.stream};

  auto transfer = [&](i64 place) {
    const Operand& operand = operands[place];
    const ok::Layout home = {homes[place], operand.line, operand.item};
    const ok::Layout stage = {data[place], operand.pitch, operand.item_size};
    const bool reads = place < step.read_count;
    const i64 count = !operand.pitch ? 1 : step.across ? width : rows;
    step.copy(operand.item_size, reads ? stage : home, reads ? home : stage, count, step.across ? rows : width);
  };
  for (i64 place = 0; place < step.operand_count; place++) {
    const Operand& operand = operands[place];
    if (operand.slot < 0) continue;
    homes[place] = run.slots[operand.slot];
    for (i64 axis = 0; axis < step.rank; axis++) homes[place] += index[axis] * step.grid_steps(place)[axis];
    data[place] = operand.stage < 0 ? homes[place] : scratch + operand.stage;
    lines[place] = operand.stage < 0 ? operand.line : operand.pitch;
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
