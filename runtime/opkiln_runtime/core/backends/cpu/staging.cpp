// The two Stagers of cpu/staging.h, for arrays of OK_ELEMENT.
#define OK_METHOD inline __attribute__((always_inline))

#include "cpu/staging.h"

#include "cpu/exact.h"
#include "cpu/transposing.h"

namespace ok::detail {

using Element = OK_ELEMENT;
constexpr i64 SIZE = sizeof(Element);

OK_FN int lanes_of(int left) { return left < LANES ? left : LANES; }

OK_FN F load_some(const char* from, int count) {
  return count == LANES ? load((const Element*)from) : load((const Element*)from, count);
}

template <class T = Element>
OK_FN void store_some(char* to, F values, int count) {
  if constexpr (IS_WHOLE<T>) {
    exact_store((T*)to, exact(values), count);
  } else {
    count == LANES ? store((T*)to, values) : store((T*)to, values, count);
  }
}

// Calls `move` with each vector, the address of its first element, and how many elements it has.
template <class Move>
OK_FN void each_vector(const Block block, const Move& move) {
  constexpr int WAYS = 4;
  const int grouped = block.items / (WAYS * LANES) * WAYS;
  for (int line = 0; line < block.lines && grouped; line++) {
    for (int first = 0; first < grouped; first += WAYS) {
      F* vector = block.vectors + line * block.line_pitch + first * block.vector_pitch;
      char* array = block.array + line * block.line + first * LANES * block.item;
#pragma GCC unroll 4
      for (int way = 0; way < WAYS; way++) move(vector[way * block.vector_pitch], array + way * LANES * block.item, LANES);
    }
  }
  for (int nth = grouped; nth * LANES < block.items; nth++) {
    F* vector = block.vectors + nth * block.vector_pitch;
    char* array = block.array + nth * LANES * block.item;
    const int count = lanes_of(block.items - nth * LANES);
    for (int line = 0; line < block.lines; line++) move(vector[line * block.line_pitch], array + line * block.line, count);
  }
}

// For an array that is contiguous from line to line: the same with squares of LANES lines.
template <class Move>
OK_FN void each_square(const Block block, const Move& move) {
  for (int item = 0; item < block.items; item += LANES) {
    for (int line = 0; line < block.lines; line += LANES) {
      F* vectors = block.vectors + line * block.line_pitch + item / LANES * block.vector_pitch;
      move(vectors, block.array + line * SIZE + item * block.item, lanes_of(block.lines - line), lanes_of(block.items - item));
    }
  }
}

OK_FN bool is_transposed(const Block& block) { return block.line == SIZE && block.lines > 1; }

}  // namespace ok::detail

using namespace ok;
using namespace ok::detail;

extern "C" __attribute__((visibility("default"), flatten)) void opkiln_gather(const Block& block) {
  const i64 item = block.item, pitch = block.line_pitch;
  if (item == SIZE) {
    each_vector(block, [](F& to, const char* from, int count) { to = load_some(from, count); });
  } else if (item == 0) {
    each_vector(block, [](F& to, const char* from, int count) {
      to = where(first_lanes(count), load_one((const Element*)from), num(0));
    });
  } else if (is_transposed(block)) {
    each_square(block, [=](F* to, const char* from, int lines, int items) {
      F square[LANES];
#pragma GCC unroll 16
      for (int nth = 0; nth < LANES; nth++) square[nth] = nth < items ? load((const Element*)(from + nth * item), lines) : num(0);
      transpose(square);
#pragma GCC unroll 16
      for (int nth = 0; nth < LANES; nth++) {
        if (nth < lines) to[nth * pitch] = square[nth];
      }
    });
  } else {
    each_vector(block, [=](F& to, const char* from, int count) {
      char gathered[LANES * SIZE] = {};
      for (int nth = 0; nth < count; nth++) __builtin_memcpy(gathered + nth * SIZE, from + nth * item, SIZE);
      to = load((const Element*)gathered);
    });
  }
}

extern "C" __attribute__((visibility("default"), flatten)) void opkiln_scatter(const Block& block) {
  const i64 item = block.item, pitch = block.line_pitch;
  const bool fills_lines = (u64(block.array) | block.line | block.items * SIZE) % 64 == 0 && block.items % LANES == 0;
  if (item == SIZE && block.streams && fills_lines && !IS_WHOLE<Element>) {
    each_vector(block, [](F& from, char* to, int) { stream((Element*)to, from); });
  } else if (item == SIZE) {
    each_vector(block, [](F& from, char* to, int count) { store_some(to, from, count); });
  } else if (is_transposed(block)) {
    each_square(block, [=](const F* from, char* to, int lines, int items) {
      F square[LANES];
#pragma GCC unroll 16
      for (int nth = 0; nth < LANES; nth++) square[nth] = nth < lines ? from[nth * pitch] : num(0);
      transpose(square);
#pragma GCC unroll 16
      for (int nth = 0; nth < LANES; nth++) {
        if (nth < items) store_some(to + nth * item, square[nth], lines);
      }
    });
  } else {
    each_vector(block, [=](F& from, char* to, int count) {
      char narrowed[LANES * SIZE];
      store_some(narrowed, from, LANES);
      for (int nth = 0; nth < count; nth++) __builtin_memcpy(to + nth * item, narrowed + nth * SIZE, SIZE);
    });
  }
}
