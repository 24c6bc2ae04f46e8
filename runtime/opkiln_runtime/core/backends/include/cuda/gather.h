// Reads a row at positions that the kernel has computed, and adds terms to one with no atomics.
#pragma once

#include "cuda/sweeps.h"

namespace ok {

template <class T>
struct Elements {
  const char* start;
  i64 stride;

  // A position outside the row reads the nearest end.
  OK_METHOD T at(Exact position, Exact length) const {
    const double below = position < length ? position.value : length.value - 1;
    return *(const T*)(start + (below > 0 ? i64(below) : 0) * stride);
  }
};

template <class T>
OK_FN F element(Elements<T> row, Exact position, Exact length) {
  return widen(row.at(position, length));
}

template <class T>
OK_FN Exact exact_element(Elements<T> row, Exact position, Exact length) {
  return widen_exactly(row.at(position, length));
}

// A team's sums of a scatter, as a hash table with chains, whose size follows the terms and not the row. Each bucket
// belongs to one member, which adds that bucket's terms in their order.
class Scattered {
 public:
  // A launch's last two numbers are where the tables start, and their buckets: a power of two, and no fewer than the terms.
  OK_METHOD Scattered(const detail::Cursor& cursor, int number) {
    const detail::Launch& launch = cursor.launch;
    const i64* const numbers = launch.numbers + (OK_NUMBERS < 2 ? 0 : OK_NUMBERS - 2);
    const i64 table = (i64(number) * gridDim.x + blockIdx.x) * launch.teams + cursor.team.number;
    buckets = int(numbers[1]);
    entries = (Entry*)((char*)cursor.call.partials + numbers[0] + table * buckets * i64(sizeof(Entry) + sizeof(int)));
    heads = (int*)(entries + buckets);
  }

  // All the block's threads must call it together.
  template <class Body>
  OK_METHOD void add(const detail::Cursor& cursor, int count, double length, const Body& body) const {
    const int members = cursor.launch.team_size;
    if (detail::ADDS) __syncthreads();  // the table has served the team's last row
#pragma unroll 1
    for (int bucket = cursor.team.member; bucket < buckets; bucket += members) heads[bucket] = -1;
#pragma unroll 1
    for (int number = 0; cursor.live && number < count; number++) {
      Part at = {};
      at.wholes[0] = exact_num(number);
      const Term term = call(body, at);
      if (!(term.position.value >= 0 && term.position.value < length)) continue;
      const int position = int(term.position.value), bucket = position & buckets - 1;
      if ((bucket & members - 1) != cursor.team.member) continue;
      if (const int found = find(position); found >= 0) {
        entries[found].sum += term.value;
      } else {
        entries[number] = {position, heads[bucket], term.value}, heads[bucket] = number;
      }
    }
    __syncthreads();
  }

  OK_METHOD F operator[](int position) const {
    const int found = find(position);
    return found < 0 ? 0 : F(entries[found].sum);
  }

 private:
  struct Entry {
    int position, next;
    double sum;  // so that an index may repeat any number of times
  };

  Entry* entries;
  int *heads, buckets;

  OK_METHOD int find(int position) const {
    int number = heads[position & buckets - 1];
#pragma unroll 1
    while (number >= 0 && entries[number].position != position) number = entries[number].next;
    return number;
  }
};

OK_FN F element(const Scattered& sums, Exact position, Exact) { return sums[int(position.value)]; }

}  // namespace ok
