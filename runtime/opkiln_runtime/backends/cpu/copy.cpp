// Copies a block of elements between any two layouts. It is how strided operands reach a kernel.
// This is a library of its own because it would double the time that the launcher takes to compile.

#include "cpu/tile.h"

namespace {

using i64 = long long;
using ok::Layout;

constexpr i64 AHEAD = 16;  // processors do not foresee a stride that leaves the page

// A square of 16-byte lines, transposed by interleaving its two halves again and again.
template <class T>
inline __attribute__((always_inline)) void transpose(char* to, i64 to_step, const char* from, i64 from_step) {
  typedef T Line __attribute__((vector_size(16)));
  constexpr int side = 16 / sizeof(T);
  Line lines[side], mixed[side];
#pragma GCC unroll 8
  for (int i = 0; i < side; i++) __builtin_memcpy(&lines[i], from + i * from_step, 16);
#pragma GCC unroll 3
  for (int round = 1; round < side; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < side; i++) {
      const Line a = lines[i / 2], b = lines[i / 2 + side / 2];
#ifdef __clang__
#define SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(...) __builtin_shuffle(a, b, Line{__VA_ARGS__})
#endif
      if constexpr (side == 2) mixed[i] = i % 2 ? SHUFFLE(1, 3) : SHUFFLE(0, 2);
      if constexpr (side == 4) mixed[i] = i % 2 ? SHUFFLE(2, 6, 3, 7) : SHUFFLE(0, 4, 1, 5);
      if constexpr (side == 8) {
        mixed[i] = i % 2 ? SHUFFLE(4, 12, 5, 13, 6, 14, 7, 15) : SHUFFLE(0, 8, 1, 9, 2, 10, 3, 11);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < side; i++) lines[i] = mixed[i];
  }
#pragma GCC unroll 8
  for (int i = 0; i < side; i++) __builtin_memcpy(to + i * to_step, &lines[i], 16);
}

template <class T>
__attribute__((noinline)) void one_by_one(Layout to, Layout from, i64 line, i64 lines, i64 item, i64 items) {
  for (; line < lines; line++) {
    for (i64 i = item; i < items; i++) {
      __builtin_memcpy(to.data + line * to.line + i * to.item, from.data + line * from.line + i * from.item,
                       sizeof(T));
    }
  }
}

// Whole squares. `strided` is the side that is not contiguous along a line, and so is not in the cache.
template <class T, bool gathers>
__attribute__((noinline)) void squares(const Layout strided, const Layout dense, i64 lines, i64 items) {
  constexpr i64 size = sizeof(T), side = 16 / size;
  const auto square = [&](char* far, char* near) __attribute__((always_inline)) {
    gathers ? transpose<T>(near, dense.line, far, strided.item) : transpose<T>(far, strided.item, near, dense.line);
  };
  if (strided.item == lines * size && lines < items) {  // short rows with no gaps: the longer loop goes inside
    for (i64 line = 0; line < lines; line += side) {
      char *far = strided.data + line * size, *near = dense.data + line * dense.line;
      for (const char* end = near + items * size; near < end; near += 16, far += side * strided.item) square(far, near);
    }
    return;
  }
  for (i64 item = 0; item < items; item += side) {
    char *far = strided.data + item * strided.item, *near = dense.data + item * size;
    for (i64 ahead = AHEAD; strided.item != lines * size && ahead < AHEAD + side; ahead++) {
      for (i64 byte = 0; byte < lines * size; byte += 64) __builtin_prefetch(far + ahead * strided.item + byte);
    }
    for (const char* end = far + lines * size; far < end; far += 16, near += side * dense.line) square(far, near);
  }
}

template <class T>
void block(Layout to, Layout from, i64 lines, i64 items) {
  constexpr i64 size = sizeof(T), side = 16 / size;
  i64 whole_lines = 0, whole_items = 0;
  if constexpr (size > 1) {
    const bool gathers = from.line == size && to.item == size, scatters = to.line == size && from.item == size;
    if (gathers || scatters) {
      whole_lines = lines / side * side, whole_items = items / side * side;
      gathers ? squares<T, true>(from, to, whole_lines, whole_items)
              : squares<T, false>(to, from, whole_lines, whole_items);
    }
  }
  if (whole_items < items) one_by_one<T>(to, from, 0, whole_lines, whole_items, items);
  if (whole_lines < lines) one_by_one<T>(to, from, whole_lines, lines, 0, items);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) ok::BlockCopy opkiln_copy;

void opkiln_copy(i64 size, const Layout& to, const Layout& from, i64 lines, i64 items) {
  if (size == 1) block<unsigned char>(to, from, lines, items);
  if (size == 2) block<unsigned short>(to, from, lines, items);
  if (size == 4) block<unsigned>(to, from, lines, items);
  if (size == 8) block<unsigned long long>(to, from, lines, items);
}
