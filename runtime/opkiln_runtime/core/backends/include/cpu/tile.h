// The one argument of a CPU kernel: a block of rows. The launcher has made each operand contiguous or
// constant in the direction in which the kernel's vectors run; a "line" is a run in that direction.
#pragma once

namespace ok {

struct Tile {
  long long rows, width;
  long long column, row_width;  // where the tile starts in its rows, and their whole width
  char* const* data;      // the first element of each operand
  const long long* step;  // its bytes from one line to the next
  const double* params;
  const long long* numbers;  // what else it needs to find its elements; tiling.py lists them
  void* scratch;  // for the values that one pass keeps for another
  bool stream;    // the results are aligned, and too large to be worth caching
  // Tiles that share a row run one pass at a time, and one more operand is their common scratch memory.
  // Otherwise it is -1.
  int only_pass;
};

// Returns the slot of an index operand that was out of range, or -1.
using TileKernel = int(const Tile*);

struct Layout {
  char* data;
  long long line, item;  // the steps between lines and along one, in bytes
};

// How the launcher makes an operand contiguous.
using BlockCopy = void(long long item_size, const Layout& to, const Layout& from, long long lines, long long items);

}  // namespace ok
