// A launch that serves up to OK_BATCH calls, each of which is one row. They share its geometry and their params.
// The table travels as an argument, so it needs no copy of its own and a CUDA graph can hold it.
#pragma once

#include "cuda/launch.h"

namespace ok::detail {

// How many of the operands before a slot are present.
template <int slot>
constexpr int PRESENT = PRESENT<slot - 1> + (MODE<slot - 1> != ABSENT);
template <>
constexpr int PRESENT<0> = 0;

struct Member {
  i64 first_block, width;
  Value operands[PRESENT<OPERANDS>];

  OK_METHOD Call call(const Call& shared) const {
    Call own = shared;
    each_operand([&](auto slot) {
      if constexpr (MODE<slot.value> != ABSENT) own.operands[slot.value] = operands[PRESENT<slot.value>];
    });
    return own;
  }
};

struct Batch {
  i64 count;
  Member members[OK_BATCH];

  OK_METHOD const Member& owner_of(u32 block) const {
    int low = 0;
#pragma unroll 1
    for (int high = int(count); high - low > 1;) {
      const int middle = (low + high) / 2;
      const bool is_reached = u32(members[middle].first_block) <= block;
      low = is_reached ? middle : low, high = is_reached ? high : middle;
    }
    return members[low];
  }
};

static_assert(sizeof(Launch) + sizeof(Call) + sizeof(Batch) <= 4096, "what every driver allows a kernel's arguments");

}  // namespace ok::detail
