// A 64-bit hash of an array's elements, at about the speed of reading them. It is the same at any thread count.
#pragma once

#include "threads.h"

namespace fingerprints {

constexpr i64 BLOCK_BYTES = 64 << 10, BYTES_A_THREAD = 256 << 10;
constexpr i64 STATE_BYTES = 512;  // enough lanes that no multiplication waits for the last

typedef unsigned Lanes __attribute__((vector_size(OK_VECTOR_BYTES), aligned(1)));

// SplitMix64's finaliser. Like the step of the lanes below, it is one to one, so it loses no single change.
inline __attribute__((always_inline)) u64 mix(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

inline u64 of_words(const char* data, i64 bytes, u64 seed) {
  u64 sum = 0, word;
  for (; bytes >= 8; data += 8, bytes -= 8) {
    __builtin_memcpy(&word, data, 8);
    sum += mix(word ^ (seed += 0x9E3779B97F4A7C15));
  }
  for (word = 0; bytes--;) word = word << 8 | (unsigned char)data[bytes];
  return sum + mix(word ^ (seed + 0x9E3779B97F4A7C15));
}

inline u64 of_bytes(const char* data, i64 bytes, u64 seed) {
  if (bytes < 2 * STATE_BYTES) return of_words(data, bytes, seed);
  alignas(64) Lanes state[STATE_BYTES / sizeof(Lanes)] = {};
  for (; bytes >= STATE_BYTES; bytes -= STATE_BYTES) {
    for (Lanes& lanes : state) {
      const Lanes product = (lanes ^ *(const Lanes*)data) * 0x85EBCA6B;
      lanes = (product ^ product >> 15) * 0xC2B2AE35;
      data += sizeof(Lanes);
    }
  }
  return of_words((const char*)state, STATE_BYTES, ~seed) + of_words(data, bytes, seed);
}

// For a view with a step, whose runs are single elements: they are gathered, and hashed as adjacent bytes.
template <class T>
inline u64 of_elements(const char* data, i64 stride, i64 count, u64 seed) {
  constexpr i64 MOST = 8192 / sizeof(T);
  T gathered[MOST];
  u64 sum = 0;
  for (; count > 0; count -= MOST) {
    const i64 size = lesser(count, MOST);
    for (T *to = gathered, *end = to + size; to < end; data += stride) __builtin_memcpy(to++, data, sizeof(T));
    sum += of_bytes((const char*)gathered, size * sizeof(T), seed = mix(seed + 1));
  }
  return sum;
}

// An array as runs of adjacent bytes, cut into pieces of at most a block.
class Pieces {
 public:
  explicit Pieces(const Array& array) : data(array.data), run(array.descr->item_size) {
    for (int axis = 0; axis < array.rank; axis++) {
      const i64 size = array.shape[axis], stride = array.strides[axis];
      if (!size) run = 0;
      if (size < 2 || !stride) continue;
      if (stride < 0) data += (size - 1) * stride;
      insert({size, stride < 0 ? -stride : stride});
    }
    for (; first < rank && axes[first].stride == run; first++) run *= axes[first].size;
    if (run > BLOCK_BYTES || first == rank) axes[--first] = {(run + BLOCK_BYTES - 1) / BLOCK_BYTES, BLOCK_BYTES};
    for (int axis = first; axis < rank; axis++) count *= axes[axis].size;
  }

  u64 hash() {
    if (!run) return 0;
    const i64 piece_bytes = lesser(run, BLOCK_BYTES);
    per_task = BLOCK_BYTES / piece_bytes;
    const i64 tasks = (count + per_task - 1) / per_task;
    if (tasks == 1) return of_range(0, count);
    const auto task = [](void* context, i64 number, int) {
      Pieces& self = *(Pieces*)context;
      const i64 start = number * self.per_task;
      __atomic_add_fetch(&self.sum, self.of_range(start, lesser(start + self.per_task, self.count)), __ATOMIC_RELAXED);
    };
    threads::run(task, this, tasks, threads::available(count * piece_bytes / BYTES_A_THREAD, false));
    return sum;
  }

 private:
  struct Axis {
    i64 size, stride;
  };

  const char* data;
  i64 run, count = 1, per_task;
  Axis axes[1 + MOST_AXES];  // from `first` to `rank`, by rising stride
  int first = 1, rank = 1;
  u64 sum = 0;

  void insert(Axis axis) {
    int place = rank++;
    for (; place > first && axes[place - 1].stride > axis.stride; place--) axes[place] = axes[place - 1];
    axes[place] = axis;
  }

  u64 of_range(i64 piece, i64 end) const {
    const Axis inner = axes[first];
    u64 total = 0;
    while (piece < end) {
      const char* line = data;
      for (i64 axis = first + 1, rest = piece / inner.size; axis < rank; rest /= axes[axis++].size) {
        line += rest % axes[axis].size * axes[axis].stride;
      }
      const i64 index = piece % inner.size, pieces = lesser(inner.size - index, end - piece);
      total += of_line(line, index, pieces, mix(piece));
      piece += pieces;
    }
    return total;
  }

  // Of some pieces along the innermost axis.
  u64 of_line(const char* line, i64 index, i64 pieces, u64 seed) const {
    const i64 stride = axes[first].stride;
    line += index * stride;
    if (run == 2) return of_elements<unsigned short>(line, stride, pieces, seed);
    if (run == 4) return of_elements<unsigned>(line, stride, pieces, seed);
    if (run == 8) return of_elements<u64>(line, stride, pieces, seed);
    u64 total = 0;
    for (; pieces--; index++, line += stride) {
      const i64 bytes = run > BLOCK_BYTES ? lesser(BLOCK_BYTES, run - index * BLOCK_BYTES) : run;
      total += of_bytes(line, bytes, seed = mix(seed + 1));
    }
    return total;
  }
};

inline u64 of(const Array* array) { return Pieces(*array).hash(); }

}  // namespace fingerprints
