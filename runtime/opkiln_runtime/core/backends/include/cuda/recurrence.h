// The loops of a recurrence on a GPU. A block is a task: its teams take a row each through the whole sequence, with
// the loads of the next steps in flight.
//
// The backward takes the chunks in reverse. It replays each from its checkpoint into a record in global memory, and
// then runs the gradient's steps on that. A gradient that the rows share is summed through shuffles, and then over the
// warps through shared memory.
#pragma once

#define OK_METHOD __device__ __forceinline__
#define OK_KERNEL static __device__ __forceinline__ void
#define OK_INLINED

#include "cuda/step.h"

#ifndef OK_TARGET_IS_UNSET

extern __shared__ __align__(16) char ok_shared[];

namespace ok {

OK_KERNEL forward(Forward& step);
OK_KERNEL backward(Backward& step);

namespace detail {

constexpr int AHEAD = OK_AHEAD;

// Calls `run` with each number below `count`, and with what `fetch` gave for it AHEAD calls earlier. The loop is
// unrolled, since to move a register would wait for its load.
template <class Fetch, class Run>
OK_FN void pipeline(int count, const Fetch& fetch, const Run& run) {
  Fetched ahead[AHEAD];
#pragma unroll
  for (int way = 0; way < AHEAD; way++) fetch(ahead[way], min(way, count - 1));
#pragma unroll 1
  for (int first = 0; first < count; first += AHEAD) {
#pragma unroll
    for (int way = 0; way < AHEAD; way++) {
      if (first + way >= count) break;
      Fetched now = ahead[way];
      if (first + way + AHEAD < count) fetch(ahead[way], first + way + AHEAD);
      run(now, first + way);
    }
  }
}

template <int count, int first>
OK_FN void fetch_slots(const Thread& thread, Fetched& fetched, i64 time) {
  OK_EACH(count, first, slot, if constexpr (IS_FETCHED<slot>) each_index<SHARE<slot>>([&](int index) {
    fetched.operands.at<slot>(index) = thread.fetch<slot>(time, index);
  }));
}

// The states before a chunk.
OK_FN void load_states(Thread& thread, i64 chunk) {
  OK_EACH(STATES, FIRST, slot, {
    if (chunk) thread.load<slot - FIRST + CHECKPOINT, slot>(chunk - 1);
    else if (thread.is_given<slot>()) thread.load<slot>();
    else thread.fill<slot>(default_of(slot));
  });
}

OK_FN void run_forward(Thread& thread, const Chunk& chunk) {
  const auto fetch = [&](Fetched& fetched, int nth) { fetch_slots<INPUTS, 0>(thread, fetched, chunk.start + chunk.index(nth)); };
  pipeline(chunk.steps, fetch, [&](Fetched& fetched, int nth) {
    if constexpr (IS_BACKWARD) {
      OK_EACH(STATES, 0, state, each_index<SHARE<FIRST + state>>([&](int index) {
        thread.recorded(nth, RECORDED<state> + index) = thread.cell<FIRST + state>(index);
      }));
    }
    Forward step(thread, fetched, chunk.start + chunk.index(nth), nth);
    forward(step);
    thread.copy_states<FIRST, NEXT>();
  });
}

#if !OK_BACKWARD

OK_FN void run(Thread& thread) {
  load_states(thread, 0);
  for (i64 number = 0; number < count_chunks(thread.launch); number++) {
    const Chunk chunk(thread.launch, number);
    run_forward(thread, chunk);
    if (chunk.steps == CHUNK) OK_EACH(STATES, 0, state, thread.store_row<CHECKPOINT + state, FIRST + state>(number));
  }
  OK_EACH(STATES, 0, state, thread.store_row<LAST + state, FIRST + state>());
}

#else

// Where a SHARED gradient starts among a warp's sums.
constexpr int sums_before(int slot) {
  int count = 0;
  for (int earlier = INPUT_GRAD; earlier < slot; earlier++) count += OPERANDS[earlier].mode == SHARED ? OPERANDS[earlier].width : 0;
  return count;
}
template <int slot>
constexpr int SUMS_BEFORE = sums_before(slot);
constexpr int SUMS = SUMS_BEFORE<FIRST_GRAD>;

template <int slot>
OK_FN void sum_within_warp(Thread& thread) {
  F* sums = (F*)ok_shared + threadIdx.x / WARP * SUMS + SUMS_BEFORE<slot>;
  each_index<SHARE<slot>>([&](int index) {
    F sum = thread.is_idle ? num(0) : thread.cell<slot>(index);
#pragma unroll
    for (int distance = TEAM; distance < WARP; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    const int position = index * TEAM + thread.member;
    if (threadIdx.x % WARP < TEAM && position < WIDTH_OF<slot>) sums[position] = sum;
  });
}

template <int slot>
OK_FN void sum_over_warps(const Thread& thread, i64 time) {
#pragma unroll 1
  for (int position = threadIdx.x; position < WIDTH_OF<slot>; position += blockDim.x) {
    const F* sums = (const F*)ok_shared + SUMS_BEFORE<slot> + position;
    F sum = *sums;
#pragma unroll 1
    for (int warp = 1; warp < blockDim.x / WARP; warp++) sum += sums[warp * SUMS];
    thread.write<slot>(time, position, sum);
  }
}

OK_FN void store_step_grads(Thread& thread, i64 time) {
  OK_EACH(INPUTS, INPUT_GRAD, slot, {
    if constexpr (IS_BROADCAST<slot>) thread.cell<slot>(0) = WIDTH ? join_team<Sum>(thread.cell<slot>(0)) : num(0);
    if constexpr (MODE<slot> == EACH) thread.store_row<slot, slot>(time);
    if constexpr (MODE<slot> == SHARED) sum_within_warp<slot>(thread);
  });
  if constexpr (SUMS > 0) {
    __syncthreads();
    OK_EACH(INPUTS, INPUT_GRAD, slot, if constexpr (MODE<slot> == SHARED) sum_over_warps<slot>(thread, time));
    __syncthreads();
  }
}

OK_FN void run_backward(Thread& thread, const Chunk& chunk) {
  const auto fetch = [&](Fetched& fetched, int back) {
    const int nth = chunk.steps - 1 - back;
    fetch_slots<INPUTS, 0>(thread, fetched, chunk.start + chunk.index(nth));
    fetch_slots<RESULTS, RESULT>(thread, fetched, chunk.start + chunk.index(nth));
    each_index<RECORD>([&](int place) { fetched.record[place] = thread.recorded(nth, place); });
  };
  pipeline(chunk.steps, fetch, [&](Fetched& fetched, int back) {
    const int nth = chunk.steps - 1 - back;
    Backward step(thread, fetched, chunk.start + chunk.index(nth), nth);
    backward(step);
    thread.copy_states<LAST, NEXT_GRAD>();
    store_step_grads(thread, chunk.start + chunk.index(nth));
  });
}

template <int>
using AlwaysDouble = double;

OK_FN void run(Thread& thread) {
  Shares<AlwaysDouble, AllSlots> totals = {};  // of the sums over time, which take a chunk at once
  OK_EACH(STATES, LAST, slot, thread.is_given<slot>() ? thread.load<slot>() : thread.fill<slot>(num(0)));
  for (i64 number = count_chunks(thread.launch); number--;) {
    const Chunk chunk(thread.launch, number);
    load_states(thread, number);
    run_forward(thread, chunk);
    OK_EACH(INPUTS, INPUT_GRAD, slot, if constexpr (MODE<slot> == FIXED) thread.fill<slot>(num(0)));
    run_backward(thread, chunk);
    OK_EACH(INPUTS, INPUT_GRAD, slot, if constexpr (MODE<slot> == FIXED) each_index<SHARE<slot>>([&](int index) {
      totals.at<slot>(index) += thread.cell<slot>(index);
    }));
  }
  OK_EACH(INPUTS, INPUT_GRAD, slot, if constexpr (MODE<slot> == FIXED) each_index<SHARE<slot>>([&](int index) {
    thread.store<slot>(0, index, F(totals.at<slot>(index)));
  }));
  OK_EACH(STATES, 0, state, thread.store_row<FIRST_GRAD + state, LAST + state>());
}

#endif

}  // namespace detail
}  // namespace ok

// Named for its op, as a profiler shows it. A thread may have all the registers that it needs.
extern "C" __global__ void __launch_bounds__(256, 1)
    OK_NAME(const __grid_constant__ ok::detail::Launch launch, const __grid_constant__ ok::detail::Call call) {
  using namespace ok;
  using namespace ok::detail;
  Thread thread(launch, call);
  OK_EACH(INPUTS, 0, slot, if constexpr (MODE<slot> == FIXED) thread.load<slot>());
  run(thread);
}

#endif
