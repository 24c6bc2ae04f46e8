// One step of a recurrence on a GPU. A team of neighbouring threads keeps a row in its registers: element i is
// with member i % TEAM. Every member has each value that is one for the row. recurrence.py sets these macros:
//
//   OK_TEAM       a power of two, up to a warp. It is 1 if the step moves elements along the row.
//   OK_ELEMENTS   the type of each slot's array
//   OK_DENSE      for each slot, whether its row is contiguous
//   OK_AHEAD      how many steps' loads are in flight
#pragma once

#include "cuda/random.h"
#include "stage.h"

#ifdef OK_TARGET_IS_UNSET
#define OK_TEAM 1
#define OK_ELEMENTS
#define OK_DENSE
#define OK_AHEAD 1
#endif

namespace ok {

struct Immediate {};  // the type of a number, which comes with the launch

namespace detail {

constexpr int TEAM = OK_TEAM, WARP = 32;
constexpr int MOST_UNROLLED = 32;  // a longer row of one thread is in local memory
constexpr bool DENSE[] = {OK_DENSE false};

template <int slot>
using Element = typename TypeAt<slot, Real, OK_ELEMENTS Real>::Type;

// A member's share of a row.
constexpr int share(int width) { return (width + TEAM - 1) / TEAM; }
template <int slot>
constexpr int SHARE = share(WIDTH_OF<slot>);
template <int state>
constexpr int RECORDED = recorded_before(state, share);
constexpr int RECORD = RECORDED<STATES> + KEPT;

template <int slot>
constexpr bool IS_FETCHED = MODE<slot> == EACH || MODE<slot> == SHARED;

union Value {
  char* data;
  double number;
};

// What changes from call to call. An array that the call lacks is null.
struct Call {
  Value operands[SLOTS + !SLOTS];
  Real* records;  // [block][step][place][thread]
  double params[OK_PARAMS + 1];
};

template <int count, class Action>
OK_FN void each_index(const Action& action) {
#pragma unroll(count <= MOST_UNROLLED ? MOST_UNROLLED : 1)
  for (int index = 0; index < count; index++) action(index);
}

template <int slot, class T>
struct Share {
  T values[SHARE<slot> + !SHARE<slot>];
};

// A share of a row for each slot. The compiler drops those that nothing reads.
template <template <int> class Type, class Slots>
struct Shares;
template <template <int> class Type, int... slots>
struct Shares<Type, Places<slots...>> : Share<slots, Type<slots>>... {
  template <int slot>
  OK_METHOD Type<slot>& at(int index) {
    return static_cast<Share<slot, Type<slot>>&>(*this).values[WIDTH_OF<slot> == 1 ? 0 : index];
  }
};

template <int>
using AlwaysReal = F;
using AllSlots = Counted<FIRST_GRAD + STATES + 1>::Type;

// What a step loads. It stays unconverted, since the first use of a register waits for its load.
struct Fetched {
  Shares<Element, AllSlots> operands;
  F record[RECORD + 1];
};

// Where a thread is, and what it carries from step to step.
class Thread {
 public:
  OK_METHOD Thread(const Launch& launch, const Call& call) : launch(launch), call(call), task(launch, blockIdx.x) {
    member = threadIdx.x % TEAM, lane = threadIdx.x / TEAM;
    is_idle = lane >= task.lanes;
    if (is_idle) lane = 0;  // it must still take part in shuffles and barriers, so it repeats a row
  }

  template <int length>
  OK_METHOD bool has(int index) const {
    return length % TEAM == 0 || index * TEAM + member < length;
  }

  template <int slot>
  OK_METHOD bool is_given() const {
    return call.operands[slot].data || is_immediate(Element<slot>{});
  }

  // The element at a position in the row.
  template <int slot>
  OK_METHOD Element<slot>* address(i64 time, int position) const {
    const Strides& strides = launch.strides[slot];
    constexpr bool is_dense = DENSE[slot];
    char* row = call.operands[slot].data + task.offset(strides) + lane * strides.lane + time * strides.time;
    return (Element<slot>*)(row + position * (is_dense ? i64(sizeof(Element<slot>)) : strides.row));
  }

  template <int slot>
  OK_METHOD Element<slot> fetch(i64 time, int index) const {
    if constexpr (WIDTH_OF<slot> == 1) return *address<slot>(time, 0);
    return has<WIDTH_OF<slot>>(index) ? *address<slot>(time, index * TEAM + member) : Element<slot>{};
  }

  // Reads a slot's row into the cells of `home`.
  template <int slot, int home = slot>
  OK_METHOD void load(i64 time = 0) {
    each_index<SHARE<slot>>([&](int index) {
      if constexpr (is_immediate(Element<slot>{})) {
        cell<home>(index) = num(call.operands[slot].number);
      } else {
        cell<home>(index) = widen(fetch<slot>(time, index));
      }
    });
  }

  template <int slot>
  OK_METHOD void write(i64 time, int position, F value) const {
    if constexpr (IS_WHOLE<Element<slot>>) {
      *address<slot>(time, position) = narrow<Element<slot>>(exact(value));
    } else {
      *address<slot>(time, position) = narrow<Element<slot>>(value);
    }
  }

  template <int slot>
  OK_METHOD void store(i64 time, int index, F value) const {
    const int position = index * TEAM + member;
    if (is_given<slot>() && !is_idle && position < WIDTH_OF<slot>) write<slot>(time, position, value);
  }

  template <int slot, int home>
  OK_METHOD void store_row(i64 time = 0) {
    each_index<SHARE<slot>>([&](int index) { store<slot>(time, index, cell<home>(index)); });
  }

  template <int slot>
  OK_METHOD void fill(F value) {
    each_index<SHARE<slot>>([&](int index) { cell<slot>(index) = value; });
  }

  template <int to, int from>
  OK_METHOD void copy_states() {
    if constexpr (to != from) {
      OK_EACH(STATES, 0, state, each_index<SHARE<FIRST + state>>([&](int index) {
        cell<to + state>(index) = cell<from + state>(index);
      }));
    }
  }

  template <int slot>
  OK_METHOD F& cell(int index) {
    return cells.at<slot>(index);
  }

  OK_METHOD F& recorded(int nth, int place) const {
    const i64 steps = launch.steps < CHUNK ? launch.steps : CHUNK;
    return call.records[((blockIdx.x * steps + nth) * RECORD + place) * blockDim.x + threadIdx.x];
  }

  const Launch& launch;
  const Call& call;
  const Task task;
  int member, lane;
  bool is_idle;

 private:
  static constexpr bool is_immediate(Immediate) { return true; }
  template <class T>
  static constexpr bool is_immediate(T) { return false; }

  Shares<AlwaysReal, AllSlots> cells;
};

// Every member gets the same bits.
template <class Reducer>
OK_FN F join_team(F own) {
#pragma unroll
  for (int distance = TEAM / 2; distance; distance /= 2) own = Reducer::join(own, __shfl_xor_sync(~0u, own, distance));
  return own;
}

class Step {
 public:
  OK_METHOD Step(Thread& thread, Fetched& fetched, i64 time, int nth) : thread(thread), fetched(fetched), time(time), nth(nth) {}

  template <int number>
  OK_METHOD F input(At at = {}) const {
    if constexpr (MODE<number> == ABSENT) {
      return default_of(number);
    } else if constexpr (MODE<number> == FIXED) {
      return carried<number>(at);
    } else {
      return loaded<number>(at);
    }
  }

  template <int number>
  OK_METHOD F param() const { return num(thread.call.params[number]); }

  template <int number>
  OK_METHOD Exact exact_param() const { return exact_num(thread.call.params[number]); }

  OK_METHOD Exact position(At at) const { return exact_num(at.index * TEAM + thread.member); }

  template <int slot>
  OK_METHOD Key key() const { return {seed_half<slot>(Element<slot>{}), seed_half<slot + 1>(Element<slot + 1>{})}; }

  template <int slot>
  OK_METHOD Exact row_number() const { return exact_num(double(i64(thread.address<slot>(time, 0)))); }

  template <int length, class Body>
  OK_METHOD void map(const Body& body) const {
    each_index<share(LENGTH<length>)>([&](int index) {
      const At at{index};
      call(body, at);
    });
  }

  template <int length, class... Reducers, class Body>
  OK_METHOD auto reduce(const Body& body) const {
    return reduce_at<LENGTH<length>, Reducers...>(body, typename Counted<sizeof...(Reducers)>::Type{});
  }

 protected:
  template <int slot>
  OK_METHOD F carried(At at) const { return at.is_covered ? thread.cell<slot>(at.index) : num(0); }

  template <int slot>
  OK_METHOD F loaded(At at) const { return at.is_covered ? widen(fetched.operands.at<slot>(at.index)) : num(0); }

  Thread& thread;
  Fetched& fetched;
  const i64 time;
  const int nth;  // in its chunk

 private:
  template <int length, class... Reducers, class Body, int... places>
  OK_METHOD Terms<sizeof...(places)> reduce_at(const Body& body, Places<places...>) const {
    F totals[] = {Reducers::identity()...};
    each_index<share(length)>([&](int index) {
      const At at{index};
      const auto found = call(body, at);
      if (thread.has<length>(index)) ((totals[places] = index ? Reducers::join(totals[places], found[places]) : found[places]), ...);
    });
    return {{(length ? join_team<Reducers>(totals[places]) : totals[places])...}};
  }

  template <int slot>
  OK_METHOD u32 seed_half(Immediate) const { return u32(thread.call.operands[slot].number); }

  template <int slot, class T>
  OK_METHOD u32 seed_half(T) const { return u32(*thread.address<slot>(0, 0)); }
};

}  // namespace detail

// In the kernel of the gradient this is the replay, which gives no results.
class Forward : public detail::Step {
 public:
  using Step::Step;

  template <int number>
  OK_METHOD F state(At at = {}) const { return carried<detail::FIRST + number>(at); }

  template <int number>
  OK_METHOD void set_state(At at, F value) const { thread.cell<detail::NEXT + number>(at.index) = value; }

  template <int number>
  OK_METHOD void set_result(At at, F value) const {
    if constexpr (!detail::IS_BACKWARD) thread.store<detail::RESULT + number>(time, at.index, value);
  }

  template <int number>
  OK_METHOD void set_state(F value) const { set_state<number>({}, value); }

  template <int number>
  OK_METHOD void set_result(F value) const { set_result<number>({}, value); }

  template <int number>
  OK_METHOD void keep(F value) const {
    if constexpr (detail::IS_BACKWARD) thread.recorded(nth, detail::RECORDED<detail::STATES> + number) = value;
  }

  // To compute a value again costs less than the memory that would keep it.
  template <int number>
  OK_METHOD F remember(F value) const { return value; }

  template <int number>
  OK_METHOD F remember(At, F value) const { return value; }

  // An index out of range gives NaN, since a check would wait for the GPU.
  template <int input>
  OK_METHOD void require(B) const {}
};

class Backward : public detail::Step {
 public:
  using Step::Step;

  template <int number>
  OK_METHOD F state(At at = {}) const {
    using namespace detail;
    return at.is_covered ? fetched.record[RECORDED<number> + (WIDTH_OF<FIRST + number> == 1 ? 0 : at.index)] : num(0);
  }

  template <int number>
  OK_METHOD F kept() const { return fetched.record[detail::RECORDED<detail::STATES> + number]; }

  template <int number>
  OK_METHOD F recall(F value) const { return value; }

  template <int number>
  OK_METHOD F recall(At, F value) const { return value; }

  template <int number>
  OK_METHOD B has_grad() const { return detail::MODE<detail::RESULT + number> != ABSENT; }

  template <int number>
  OK_METHOD F grad(At at = {}) const { return has_grad<number>() ? loaded<detail::RESULT + number>(at) : num(0); }

  template <int number>
  OK_METHOD F state_grad(At at = {}) const { return carried<detail::LAST + number>(at); }

  template <int number>
  OK_METHOD void set_state_grad(At at, F value) const { thread.cell<detail::NEXT_GRAD + number>(at.index) = value; }

  template <int number>
  OK_METHOD void add_input_grad(At at, F value) const {
    using namespace detail;
    constexpr int slot = INPUT_GRAD + number;
    F& cell = thread.cell<slot>(at.index);
    if constexpr (MODE<slot> == FIXED) {
      cell += value;
    } else if constexpr (IS_BROADCAST<slot>) {
      cell = (at.index ? cell : num(0)) + (thread.has<WIDTH>(at.index) ? value : num(0));
    } else {
      cell = value;
    }
  }

  template <int number>
  OK_METHOD void set_state_grad(F value) const { set_state_grad<number>({}, value); }

  template <int number>
  OK_METHOD void add_input_grad(F value) const { add_input_grad<number>({}, value); }
};

}  // namespace ok
