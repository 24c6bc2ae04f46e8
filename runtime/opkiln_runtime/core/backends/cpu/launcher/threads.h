// The thread pool. The caller works too, and never waits for a worker that has not started.
//
// Each thread begins on its own share of the tasks, so that it meets the same memory in call after call, and
// then helps with the others' shares. Idle workers spin briefly and then sleep, which leaves the cores to the
// BLAS between our ops. OpenMP does neither, and hangs in a forked child.
//
// PyTorch's OpenMP threads spin for milliseconds after each of its ops, and ours would compete with them for
// the cores. So a call on its tensors borrows those threads, and follows its setting of their number.
#pragma once

#include "python.h"

namespace threads {

constexpr int MOST = 256;
constexpr i64 SPIN_NANOSECONDS = 50'000;
constexpr u64 OPEN = u64(1) << 32;

using Task = void(void* context, i64 task, int thread);

struct alignas(128) Share {
  i64 next, end;
};

struct alignas(128) Worker {
  void* alarm;  // a lock that the sleeping worker waits for
  int asleep;
  int id;      // the kernel's, once it has started
  int avoids;  // one more than the core that it is kept off
  u64 invitation;  // counts the jobs that it was asked to join
};

static struct {
  alignas(128) u64 attendance;  // OPEN while workers may join, plus the number that have
  alignas(128) int taken;       // one caller at a time has the pool; the others work alone
  int started, size;
  Task* task;
  void* context;
  Share shares[MOST];
  Worker workers[MOST];
} pool;

static int limit = 1;          // for calls on arrays
static Object* tensors_limit;  // `torch.get_num_threads`

// From the OpenMP library that PyTorch has loaded, or null.
static struct {
  void (*parallel)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  int (*thread_number)();
} openmp;

struct Team {
  int size;
  bool is_borrowed;
};

inline void relax() {
#ifdef __x86_64__
  asm volatile("pause");
#else
  asm volatile("isb");
#endif
}

inline i64 now() {
  Timespec time;
  timespec_get(&time, 1);
  return time.seconds * 1'000'000'000 + time.nanoseconds;
}

template <class T>
inline T peek(const T& value) {
  return __atomic_load_n(&value, __ATOMIC_SEQ_CST);
}

// Other libraries switch subnormals off for a whole thread. Kernels run in the default mode regardless.
class DefaultFloatMode {
#ifdef __x86_64__
  unsigned saved = __builtin_ia32_stmxcsr();
  bool differs() const { return (saved & ~0x3fu) != 0x1f80; }
  static void set(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
  static constexpr unsigned DEFAULT = 0x1f80;
#else
  u64 saved = get();
  bool differs() const { return saved != 0; }
  static u64 get() {
    u64 mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(u64 mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
  static constexpr u64 DEFAULT = 0;
#endif

 public:
  DefaultFloatMode() {
    if (differs()) set(DEFAULT);
  }
  ~DefaultFloatMode() {
    if (differs()) set(saved);
  }
};

inline void work(int thread) {
  DefaultFloatMode mode;
  for (int turn = 0; turn < pool.size; turn++) {
    Share& share = pool.shares[(thread + turn) % pool.size];
    for (i64 task; (task = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED)) < share.end;) {
      pool.task(pool.context, task, thread);
    }
  }
}

// Linux often wakes a thread on the waker's own core, where the two then take turns for milliseconds while
// another core idles. So a worker may run wherever the caller may, except where the caller is.
inline void keep_apart(Worker& worker) {
#ifdef __linux__
  const int core = sched_getcpu(), id = peek(worker.id);
  u64 cores[16] = {};
  if (core + 1 == worker.avoids || !id || u64(core) >= 8 * sizeof cores) return;
  worker.avoids = core + 1;
  if (sched_getaffinity(0, sizeof cores, cores)) return;
  cores[core / 64] &= ~(u64(1) << core % 64);
  sched_setaffinity(id, sizeof cores, cores);  // this fails, and changes nothing, if no core is left
#endif
}

inline void await_invitation(Worker& self, u64 last) {
  for (const i64 start = now(); peek(self.invitation) == last; relax()) {
    if (u64(now() - start) < SPIN_NANOSECONDS) continue;
    __atomic_store_n(&self.asleep, 1, __ATOMIC_SEQ_CST);
    // Whoever clears `asleep` decides: if it is the caller, the alarm has been or will be released.
    if (peek(self.invitation) == last || !__atomic_exchange_n(&self.asleep, 0, __ATOMIC_SEQ_CST)) {
      PyThread_acquire_lock(self.alarm, 1);
    }
    return;
  }
}

inline void serve(void* argument) {
  const int thread = int(size_t(argument));
  Worker& self = pool.workers[thread];
#ifdef __linux__
  __atomic_store_n(&self.id, int(PyThread_get_thread_native_id()), __ATOMIC_SEQ_CST);
#endif
  for (u64 last = 0;;) {
    await_invitation(self, last);
    last = peek(self.invitation);
    if ((__atomic_add_fetch(&pool.attendance, 1, __ATOMIC_SEQ_CST) & OPEN) && thread < pool.size) work(thread);
    __atomic_sub_fetch(&pool.attendance, 1, __ATOMIC_SEQ_CST);
  }
}

// Asking also makes PyTorch pass its setting on to OpenMP, in a thread where it has not yet run an op.
inline i64 ask_pytorch() {
  Object* answer = PyObject_Vectorcall(tensors_limit, nullptr, 0, nullptr);
  if (!answer) return PyErr_Clear(), 1;
  const i64 count = PyLong_AsLongLong(answer);
  return Py_DecRef(answer), lesser<i64>(count, MOST);
}

// The threads that a job can have, starting workers as needed. Call it with the GIL.
inline Team available(i64 wanted, bool on_tensors) {
  if (wanted < 2) return {1, false};
  const int count = int(lesser<i64>(wanted, on_tensors ? ask_pytorch() : limit));
  if (on_tensors && openmp.parallel) return {count, true};
  while (pool.started + 1 < count) {
    Worker& worker = pool.workers[pool.started + 1];
    if (!worker.alarm && (worker.alarm = PyThread_allocate_lock())) PyThread_acquire_lock(worker.alarm, 1);
    if (!worker.alarm || PyThread_start_new_thread(serve, (void*)size_t(pool.started + 1)) == ~0ul) break;
    pool.started++;
  }
  return {lesser(count, pool.started + 1), false};
}

inline void work_with_own_threads() {
  __atomic_add_fetch(&pool.attendance, OPEN, __ATOMIC_SEQ_CST);
  for (int thread = 1; thread < pool.size; thread++) {
    Worker& worker = pool.workers[thread];
    keep_apart(worker);
    __atomic_add_fetch(&worker.invitation, 1, __ATOMIC_SEQ_CST);
    if (__atomic_exchange_n(&worker.asleep, 0, __ATOMIC_SEQ_CST)) PyThread_release_lock(worker.alarm);
  }
  work(0);
  __atomic_sub_fetch(&pool.attendance, OPEN, __ATOMIC_SEQ_CST);
  for (int spins = 0; peek(pool.attendance); spins++) spins < 1000 ? relax() : (void)sched_yield();
}

// Always with its whole team: to form a smaller one, GNU's library ends threads, and later starts them again.
inline void work_with_borrowed_threads() {
  const auto body = [](void*) {
    const int thread = openmp.thread_number();
    if (thread < pool.size) work(thread);
  };
  openmp.parallel(body, nullptr, 0, 0);
}

inline void run(Task* task, void* context, i64 tasks, Team team) {
  const int size = team.size;
  if (size < 2 || __atomic_exchange_n(&pool.taken, 1, __ATOMIC_ACQUIRE)) {
    DefaultFloatMode mode;
    for (i64 number = 0; number < tasks; number++) task(context, number, 0);
    return;
  }
  pool.task = task, pool.context = context, pool.size = size;
  for (int thread = 0; thread < size; thread++) {
    pool.shares[thread] = {tasks * thread / size, tasks * (thread + 1) / size};
  }
  team.is_borrowed ? work_with_borrowed_threads() : work_with_own_threads();
  __atomic_store_n(&pool.taken, 0, __ATOMIC_RELEASE);
}

// A forked child has none of the parent's threads.
inline void forget() { __builtin_memset(&pool, 0, sizeof pool), openmp = {}; }

}  // namespace threads
