// What a kernel is compiled for, and what a launch tells it. backends/cuda/structs.py has both.
//
//   OK_OPERANDS   an Operand<type, mode> for each operand, the first OK_READS of which are read
//   OK_PARAMS     the number of scalar params
//   OK_PASSES     the number of passes over a row
//   OK_PACK       elements that a thread moves at once. With 1, operands may have any strides and alignment.
//   OK_CACHED     a bit for each operand whose row is kept between passes: all but the weights
//   OK_HELD       packs of each operand that a thread keeps in registers. With 0, rows go to shared memory if they fit.
//   OK_EDGES      whether a row may have a head or a tail outside its packs
//   OK_UNALIGNED  a bit for each operand whose packs do not line up with the others'
//   OK_CLUSTER    blocks in a thread block cluster, which share a row; 1 for no cluster
//   OK_RESIDENT   blocks of 512 threads for which a processor must have registers; 0 leaves it to the compiler
//   OK_AXES       the most axes that the grid may have
//   OK_BATCH      the most calls that one launch serves (batch.h), or 0 if it serves one
//   OK_NUMBERS    how many numbers a launch has for runs.h or sweeps.h
//   OK_RUN_AXES   the axes of a row before its last, if they do not merge
//   OK_REPEATED   a bit for each operand that varies along those axes alone, and so not within a pack
//   OK_DENSE_DRAWS  whether each pack's indices count up from a multiple of 4
#pragma once

#include "cuda/random.h"
#include "terms.h"

#define OK_METHOD __device__ __forceinline__

// With no variant named, a source still compiles: to a kernel with no operands.
#ifndef OK_OPERANDS
#define OK_OPERANDS Operand<float, ABSENT>
#define OK_READS 1
#define OK_PARAMS 0
#define OK_PASSES 1
#define OK_PACK 1
#define OK_CACHED 0
#define OK_HELD 0
#define OK_EDGES 0
#define OK_UNALIGNED 0
#define OK_CLUSTER 1
#define OK_AXES 2
#define OK_NUMBERS 0
#define OK_RUN_AXES 0
#define OK_REPEATED 0
#define OK_DENSE_DRAWS 0
#define OK_UPDATE 0
#endif

namespace ok {

enum Mode {
  ABSENT,  // reads as 0, and is not written
  NUMBER,  // comes with the launch
  VECTOR,  // varies along the row
  SPLAT,   // one value for each row
  ADD,     // a result that is summed over the block's rows
  TOTAL,   // a result that is summed along the block's part of each row
  BLOCK_SUM,  // one value for each row, summed over all the rows, which one block has
  NUMBERING,  // has no memory: its addresses are the elements' indices, or the rows'
};

template <class T, Mode how>
struct Operand {
  using Element = T;
  static constexpr Mode mode = how;
};

namespace detail {

template <class... Types>
constexpr int COUNT = sizeof...(Types);
constexpr int OPERANDS = COUNT<OK_OPERANDS>, PACK = OK_PACK, HELD = OK_HELD, CLUSTER = OK_CLUSTER;
using AllSlots = Counted<OPERANDS>::Type;

template <int slot>
using OperandAt = typename TypeAt<slot, Operand<float, ABSENT>, OK_OPERANDS>::Type;
template <int slot>
using Element = typename OperandAt<slot>::Element;
template <int slot>
constexpr Mode MODE = OperandAt<slot>::mode;
template <int slot>
constexpr bool IS_LOADED = slot < OK_READS && MODE<slot> == VECTOR;
template <int slot>
constexpr bool IS_CACHED = slot < 64 && (u64(OK_CACHED) >> slot % 64 & 1);
template <int slot>
constexpr bool IS_UNALIGNED = slot < 64 && (u64(OK_UNALIGNED) >> slot % 64 & 1);
template <int slot>
constexpr bool IS_REPEATED = slot < 64 && (u64(OK_REPEATED) >> slot % 64 & 1);

template <int slot>
struct Slot {
  static constexpr int value = slot;
};

template <class Action, int... slots>
OK_FN void each_of(Action action, Places<slots...>) {
  (action(Slot<slots>{}), ...);
}

// Calls `action` for each operand, with an argument whose type holds the operand's slot.
template <class Action>
OK_FN void each_operand(Action action) {
  each_of(action, AllSlots{});
}

// Divides a number under 2^31 with one multiplication.
struct Divisor {
  u32 size, magic, shift, zero;

  OK_METHOD u32 divide(u32 number) const { return (__umulhi(number, magic) + number) >> shift; }
};

// An operand's strides, in bytes.
struct Strides {
  i64 along, down;    // to the next element of a row, and to the next row
  i64 grid[OK_AXES];  // to the next block along each of the grid's axes
  i64 shared;         // where its cached row or its sums are in shared memory
};

// A block takes `tile_rows` rows and `chunk` elements of each. The grid's first axis runs through a row's
// chunks, its second through the tiles, and the rest through whatever other axes the operands have.
// Within a block indices have 32 bits; its offset in an array has 64.
struct Launch {
  i64 rows, width;
  i32 tile_rows, chunk;
  i32 team_size, teams;          // a team of threads takes a row at a time; both are powers of two
  i32 member_shift, team_shift;  // where the two are in a thread's index
  i32 splits, stage;             // a row's chunks, and how many passes over them earlier launches have made
  i32 terms, sums_pitch;         // the most reductions in one pass; the length of a team's sums
  i32 full_tiles, short_rows;    // the tiles after the full ones have `short_rows` rows
  i64 caches;                    // whether the rows are kept in shared memory
  Divisor axes[OK_AXES];
  Strides strides[OPERANDS];
  i64 numbers[OK_NUMBERS + 1];
};

union Value {
  char* data;
  double number;
};

// What changes from call to call.
struct Call {
  Value operands[OPERANDS];
  Real* partials;  // of split rows: [tile's row][pass][term][chunk]
  double params[OK_PARAMS + 1];
};

static_assert(sizeof(Launch) == 80 + 16 * OK_AXES + 8 * OPERANDS * (3 + OK_AXES) + 8 * OK_NUMBERS, "as structs.py packs it");
static_assert(sizeof(Call) == 8 * (OPERANDS + OK_PARAMS + 2), "as plans.py packs it");

}  // namespace detail
}  // namespace ok

// The cells through which warps join their terms, and then what `Strides::shared` points at.
extern __shared__ __align__(16) char ok_shared[];
