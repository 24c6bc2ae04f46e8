// A capped pool of large buffers. Fresh pages cost a fault each, which for a cheap op is most of its time.
//
// It is a NumPy allocator, so an array owns its buffer in the usual way, and gives it back only when no view
// and no other library holds it any more. Everything here runs under the GIL.
#pragma once

#include "python.h"

namespace memory {

constexpr size_t SMALLEST = 64 << 10;  // malloc reuses smaller blocks by itself
constexpr size_t SLACK = 32 << 20;
constexpr size_t PAGE = 4096, LARGEST_PAGE = 64 << 10, HUGE_PAGE = 2 << 20;
// A first result starts half a page in, so that its stores do not look to the processor like an input's next
// loads. Further ones start elsewhere: streaming to two arrays at the same place in a page can take twice as long.
constexpr size_t OFFSETS[] = {2048, 3072, 1024, 2560};
constexpr int MADVISE_DROP = 4, MADVISE_HUGE_PAGES = 14;

struct Block {
  size_t size;
  Block *newer, *older;
};

static Block spare = {0, &spare, &spare};  // a ring, whose `size` is the bytes that it holds
static size_t cap, in_use, most_in_use;
static int result_index;  // of the array that is being made

inline Block* block_of(void* data) { return (Block*)(size_t(data) & ~(PAGE - 1)); }

inline Block* take_out(Block* block) {
  block->newer->older = block->older;
  block->older->newer = block->newer;
  spare.size -= block->size;
  return block;
}

inline void shrink_to(size_t bytes) {
  while (spare.size > bytes) {
    Block* block = take_out(spare.newer);
#ifdef __linux__
    // malloc would keep the pages of all but the largest. The system rounds a length up to its own pages.
    madvise(block, block->size / LARGEST_PAGE * LARGEST_PAGE, MADVISE_DROP);
#endif
    free(block);
  }
}

inline void* lend(Block* block) {
  in_use += block->size;
  most_in_use = in_use > most_in_use ? in_use : most_in_use;
  return (char*)block + OFFSETS[result_index % 4];
}

// Eight sizes to each doubling, so that batches of slightly different lengths share their buffers.
inline size_t size_class(size_t bytes) {
  const size_t unit = (size_t(1) << (63 - __builtin_clzll(bytes | SMALLEST))) / 8;
  return (bytes + unit - 1) / unit * unit;
}

inline void* allocate(void*, size_t bytes) {
  const size_t size = size_class(bytes + !bytes);
  for (Block* block = spare.older; block != &spare; block = block->older) {
    if (block->size == size) return lend(take_out(block));
  }
  // Spare buffers of the wrong sizes may not raise the program's peak by more than a little.
  shrink_to(SLACK + (most_in_use > in_use + size ? most_in_use - in_use - size : 0));
  void* start;
  const bool huge = size >= 2 * HUGE_PAGE;
  if (posix_memalign(&start, huge ? HUGE_PAGE : PAGE, PAGE + size)) {
    shrink_to(0);
    if (posix_memalign(&start, PAGE, PAGE + size)) return nullptr;
  }
#ifdef __linux__
  if (huge) madvise(start, PAGE + size, MADVISE_HUGE_PAGES);
#endif
  ((Block*)start)->size = size;
  return lend((Block*)start);
}

inline void release(void*, void* data, size_t) {
  if (!data) return;
  Block* block = block_of(data);
  in_use -= block->size;
  if (block->size > cap) return free(block);
  *block = {block->size, &spare, spare.older};
  spare.older = block->older->newer = block;
  spare.size += block->size;
  shrink_to(cap);
}

inline void* allocate_zeros(void*, size_t count, size_t size) {
  void* data = allocate(nullptr, count * size);
  return data ? __builtin_memset(data, 0, count * size) : nullptr;
}

inline void* reallocate(void*, void* old, size_t bytes) {
  void* data = allocate(nullptr, bytes);
  if (data && old) {
    __builtin_memcpy(data, old, lesser(bytes, block_of(old)->size));
    release(nullptr, old, 0);
  }
  return data;
}

static struct {
  char name[127];
  unsigned char version;
  void *context, *allocate, *allocate_zeros, *reallocate, *release;
} handler = {"opkiln", 1, nullptr, (void*)allocate, (void*)allocate_zeros, (void*)reallocate, (void*)release};

static Object* handler_capsule;

// What `make` gives, with the pool as NumPy's allocator meanwhile.
template <class Make>
inline Object* with_pool(Make make) {
  Object* usual = numpy::set_allocator(handler_capsule);
  if (!usual) return nullptr;
  Object *made = make(), *error[3];
  PyErr_Fetch(&error[0], &error[1], &error[2]);
  Py_DecRef(numpy::set_allocator(usual));
  Py_DecRef(usual);
  PyErr_Restore(error[0], error[1], error[2]);
  return made;
}

// Followed by the shape and the strides.
struct NewArray {
  i64 bytes, result_index, rank;
};

inline Object* new_array(Object* descr, const NewArray& wanted) {
  const i64* shape = (const i64*)(&wanted + 1);
  auto make = [&] { return numpy::new_array(descr, int(wanted.rank), shape, shape + wanted.rank); };
  if (size_t(wanted.bytes) < SMALLEST) return make();
  result_index = int(wanted.result_index);
  Object* made = with_pool(make);
  return result_index = 0, made;
}

}  // namespace memory
