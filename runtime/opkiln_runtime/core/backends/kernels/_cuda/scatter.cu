// The gradient of integer-array indexing, with no atomics: the positions are sorted by their destination, and
// each destination's rows are then added in the order in which they came. OK_ELEMENT is the rows' type.

#include "cuda/reduce.h"

#ifndef OK_ELEMENT
#define OK_ELEMENT float
#endif

using namespace ok;

struct alignas(16) Item {
  i64 destination, position;
};

// So many rows for one destination are added up ahead, so that a padding token does not leave one thread busy.
constexpr i64 GROUP = 64;

static __device__ i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Merges each `ways` sorted runs into one. An item finds its place by counting those that go before it.
// Runs of one item are read from `destinations`.
extern "C" __global__ void opkiln_merge(const i64* destinations, const Item* from, Item* to, i64 count, i64 run,
                                        i64 ways) {
  const i64 place = thread_number();
  if (place >= count) return;
  const Item own = run == 1 ? Item{destinations[place], place} : from[place];
  const i64 first = place - place % (run * ways), last = min(first + run * ways, count);
  i64 rank = first;
  for (i64 start = first; start < last; start += run) {
    i64 low = start, high = min(start + run, last);
    while (low < high) {
      const i64 middle = (low + high) / 2, other = run == 1 ? destinations[middle] : from[middle].destination;
      if (other < own.destination || (other == own.destination && middle < place)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    rank += low - start;
  }
  to[rank] = own;
}

static __device__ bool starts_group(const Item* items, i64 count, i64 place) {
  return place % GROUP == 0 && place + GROUP <= count &&
         items[place + GROUP - 1].destination == items[place].destination;
}

// In both kernels 2^shift neighbouring threads share a row.
extern "C" __global__ void opkiln_add_groups(const Item* items, const OK_ELEMENT* rows, F* groups, i64 count, i64 width,
                                             i64 shift) {
  const i64 group = thread_number() >> shift, lanes = i64(1) << shift;
  if (!starts_group(items, count, group * GROUP)) return;
  for (i64 column = thread_number() & lanes - 1; column < width; column += lanes) {
    detail::Accumulator<Sum> sum;
#pragma unroll 8
    for (int item = 0; item < GROUP; item++) {
      sum.absorb(widen(rows[items[group * GROUP + item].position * width + column]));
    }
    groups[group * width + column] = sum.total();
  }
}

extern "C" __global__ void opkiln_add_rows(const Item* items, const OK_ELEMENT* rows, const F* groups, F* result,
                                           i64 count, i64 width, i64 shift) {
  const i64 first = thread_number() >> shift, lanes = i64(1) << shift;
  if (first >= count) return;
  const i64 destination = items[first].destination;
  if (first && items[first - 1].destination == destination) return;
  for (i64 column = thread_number() & lanes - 1; column < width; column += lanes) {
    detail::Accumulator<Sum> sum;
    for (i64 place = first; place < count && items[place].destination == destination;) {
      if (starts_group(items, count, place)) {
        sum.absorb(groups[place / GROUP * width + column]);
        place += GROUP;
      } else {
        sum.absorb(widen(rows[items[place++].position * width + column]));
      }
    }
    result[destination * width + column] = sum.total();
  }
}
