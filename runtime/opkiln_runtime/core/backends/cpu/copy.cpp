// Copies a block of elements between any two layouts. It is how strided operands reach a kernel.
// This is a library of its own because it would double the time that the launcher takes to compile.

#include "cpu/tile.h"

#define INLINE inline __attribute__((always_inline))

namespace {

using i64 = long long;
using ok::Layout;

constexpr i64 AHEAD = 16;  // processors do not foresee a stride that leaves the page

// In bytes: a register, and the longest piece of one within which any interleaving is one instruction.
#if defined(__AVX512BW__)
constexpr int REGISTER = 64, LONGEST_PIECE = 64;
#elif defined(__AVX2__)
constexpr int REGISTER = 32, LONGEST_PIECE = 16;
#else
constexpr int REGISTER = 16, LONGEST_PIECE = 16;
#endif

template <class T, int bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(bytes)));
};

template <int size>
struct Span {
  char bytes[size];
};

template <class Line>
struct __attribute__((packed)) Unaligned {
  Line line;
};

// A register's pieces lie `step` apart in memory. Without assembly, g++ moves them through the stack.
// Only x86 has registers of several pieces, and on Arm clang refuses its assembly even in a discarded branch.
template <int piece, int number = 0, class Line>
INLINE Line gather(const char* from, i64 step, Line line) {
  const auto& span = *(const Span<piece>*)(from + number * step);
  if constexpr (sizeof line == piece) {
    line = ((const Unaligned<Line>&)span).line;
#ifdef __x86_64__
  } else if constexpr (number == 0) {
    if constexpr (sizeof line == 32) asm("vbroadcasti128 %1, %0" : "=x"(line) : "m"(span));
    if constexpr (sizeof line == 64) asm("vbroadcasti32x%c2 %1, %0" : "=v"(line) : "m"(span), "n"(piece / 4));
  } else if constexpr (sizeof line == 32) {
    asm("vinserti128 $1, %1, %0, %0" : "+x"(line) : "m"(span));
  } else {
    asm("vinserti32x%c2 %3, %1, %0, %0" : "+v"(line) : "m"(span), "n"(piece / 4), "n"(number));
#endif
  }
  if constexpr (piece * (number + 1) < sizeof line) line = gather<piece, number + 1>(from, step, line);
  return line;
}

template <int piece, int number = 0, class Line>
INLINE void scatter(Line line, char* to, i64 step) {
  auto& span = *(Span<piece>*)(to + number * step);
  if constexpr (sizeof line == piece) {
    ((Unaligned<Line>&)span).line = line;
#ifdef __x86_64__
  } else if constexpr (sizeof line == 32) {
    asm("vextracti128 %2, %1, %0" : "=m"(span) : "x"(line), "n"(number));
  } else {
    asm("vextracti32x%c3 %2, %1, %0" : "=m"(span) : "v"(line), "n"(number), "n"(piece / 4));
#endif
  }
  if constexpr (piece * (number + 1) < sizeof line) scatter<piece, number + 1>(line, to, step);
}

// Within each piece of `side` elements, alternates those of one half of `a` and of `b`.
template <int side, int half, class Line, int... lanes>
INLINE Line interleave(Line a, Line b) {
  constexpr int count = sizeof a / sizeof a[0], lane = sizeof...(lanes);
  if constexpr (lane < count) {
    constexpr int source = lane / side * side + half * side / 2 + lane % side / 2 + lane % 2 * count;
    return interleave<side, half, Line, lanes..., source>(a, b);
  } else {
#ifdef __clang__
    return __builtin_shufflevector(a, b, lanes...);
#else
    return __builtin_shuffle(a, b, Line{lanes...});
#endif
  }
}

// Transposes as many squares as a register of `bytes` has pieces, by interleaving each one's two halves again
// and again. The squares lie side by side at `near`, and one after another at `far`.
template <class T, bool gathers, int piece, int bytes>
INLINE void transpose(char* far, i64 far_step, char* near, i64 near_step) {
  using Line = typename VectorOf<T, bytes>::Type;
  constexpr int side = piece / sizeof(T);
  Line lines[side], mixed[side];
#pragma GCC unroll 16
  for (int i = 0; i < side; i++) {
    lines[i] = gathers ? gather<piece>(far + i * far_step, side * far_step, Line{}) : gather<bytes>(near + i * near_step, 0, Line{});
  }
#pragma GCC unroll 4
  for (int round = 1; round < side; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < side / 2; i++) {
      mixed[2 * i] = interleave<side, 0>(lines[i], lines[i + side / 2]);
      mixed[2 * i + 1] = interleave<side, 1>(lines[i], lines[i + side / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < side; i++) lines[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < side; i++) {
    gathers ? scatter<bytes>(lines[i], near + i * near_step, 0) : scatter<piece>(lines[i], far + i * far_step, side * far_step);
  }
}

template <class T>
__attribute__((noinline)) void one_by_one(const Layout to, const Layout from, i64 lines, i64 items) {
  for (i64 line = 0; line < lines; line++) {
    for (i64 i = 0; i < items; i++) {
      __builtin_memcpy(to.data + line * to.line + i * to.item, from.data + line * from.line + i * from.item,
                       sizeof(T));
    }
  }
}

INLINE Layout moved(const Layout& layout, i64 lines, i64 items) {
  return {layout.data + lines * layout.line + items * layout.item, layout.line, layout.item};
}

struct Loop {
  i64 count, far, near;  // and the steps on each side
};

// The largest squares that fit, and then smaller ones for the rest. `strided` is the side that is not
// contiguous along a line, and so is not in the cache. A square has at most 16 lines, to stay in registers.
template <class T, bool gathers, int piece = LONGEST_PIECE / (sizeof(T) == 2 && LONGEST_PIECE == 64 ? 2 : 1),
          int bytes = REGISTER>
__attribute__((noinline)) void squares(const Layout strided, const Layout dense, i64 lines, i64 items) {
  constexpr i64 size = sizeof(T), side = piece / size, group = bytes / size;
  const i64 whole_lines = lines / side * side, whole_items = whole_lines ? items / group * group : 0;
  // Short rows with no gaps are in the cache after the first lines, and the longer loop goes inside.
  const bool is_short = strided.item == lines * size && lines < items;
  Loop inner = {whole_lines / side, piece, side * dense.line}, outer = {whole_items / group, group * strided.item, bytes};
  if (is_short) {
    const Loop longer = outer;
    outer = inner, inner = longer;
  }
  for (i64 turn = 0; turn < outer.count; turn++) {
    char *far = strided.data + turn * outer.far, *near = dense.data + turn * outer.near;
    for (i64 ahead = AHEAD; strided.item != lines * size && ahead < AHEAD + group; ahead++) {
      for (i64 byte = 0; byte < lines * size; byte += 64) __builtin_prefetch(far + ahead * strided.item + byte);
    }
    for (i64 left = inner.count; left; left--, far += inner.far, near += inner.near) {
      transpose<T, gathers, piece, bytes>(far, strided.item, near, dense.line);
    }
  }
  const auto rest = [&](i64 line, i64 item, i64 lines_left, i64 items_left) __attribute__((always_inline)) {
    if (!lines_left || !items_left) return;
    const Layout far = moved(strided, line, item), near = moved(dense, line, item);
    if constexpr (bytes > 16) {
      squares<T, gathers, (piece > 16 ? piece / 2 : 16), (piece > 16 ? bytes : 16)>(far, near, lines_left, items_left);
    } else {
      one_by_one<T>(gathers ? near : far, gathers ? far : near, lines_left, items_left);
    }
  };
  rest(whole_lines, 0, lines - whole_lines, whole_items);
  rest(0, whole_items, lines, items - whole_items);
}

template <class T>
void block(const Layout& to, const Layout& from, i64 lines, i64 items) {
  constexpr i64 size = sizeof(T);
  if constexpr (size > 1) {
    if (from.line == size && to.item == size) return squares<T, true>(from, to, lines, items);
    if (to.line == size && from.item == size) return squares<T, false>(to, from, lines, items);
  }
  one_by_one<T>(to, from, lines, items);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) ok::BlockCopy opkiln_copy;

void opkiln_copy(i64 size, const Layout& to, const Layout& from, i64 lines, i64 items) {
  if (size == 1) block<unsigned char>(to, from, lines, items);
  if (size == 2) block<unsigned short>(to, from, lines, items);
  if (size == 4) block<unsigned>(to, from, lines, items);
  if (size == 8) block<unsigned long long>(to, from, lines, items);
}
