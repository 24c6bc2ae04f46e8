// How a recurrence's kernel has a block of an array copied to vectors of Reals, or back. staging.cpp does that for
// one dtype and any strides, so a kernel is compiled for neither.
#pragma once

#include "cpu/lanes.h"

namespace ok {

// Element i of line l lies at array + l * line + i * item, and in lane i % LANES of the vector
// vectors[l * line_pitch + i / LANES * vector_pitch]. Lanes past the last item are read as 0, and not written.
struct Block {
  char* array;
  i64 line, item;
  F* vectors;
  i64 line_pitch, vector_pitch;
  int lines, items;
  bool streams;  // the array is too large to be worth caching
};

using Stager = void(const Block&);

}  // namespace ok
