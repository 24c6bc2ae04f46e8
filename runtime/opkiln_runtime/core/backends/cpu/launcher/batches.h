// Runs many planned calls of one kernel as one task for the threads. Each call has an `out` for every result.
// These are the steps of `Batcher.prepare` in Python, and whatever needs a closer look is left to that.
#pragma once

#include "calls.h"

namespace batches {

constexpr i64 ELEMENTS_A_THREAD = 8192;
constexpr int SPANS = 3;  // the field of a `_Member`

struct Member {
  const jobs::Job* job;
  steps::Run run;
  i64 first_tile;

  // A job of several steps runs by itself, and has no tiles in the batch.
  bool is_alone() const { return job->steps != 1 || job->temporaries; }
};

// The memory of an update's param, which is written, or of its gradient.
struct Extent {
  char *low, *high;
  i64 is_written;
};

// Followed by its members, their extents, and each one's addresses and numbers.
struct Batch {
  i64 count, tiles, elements, scratch_bytes, on_tensors;
  char* scratch;

  Member* members() const { return (Member*)(this + 1); }
};

inline void run_tile(void* context, i64 tile, int thread) {
  const Batch& batch = *(Batch*)context;
  const Member* members = batch.members();
  i64 low = 0;
  for (i64 high = batch.count; high - low > 1;) {
    const i64 middle = (low + high) / 2;
    (members[middle].first_tile <= tile ? low : high) = middle;
  }
  steps::Run run = members[low].run;
  run.scratch = batch.scratch + thread * batch.scratch_bytes;
  steps::run_tile(&run, tile - members[low].first_tile, 0);
}

inline bool run_alone(const Member& member, bool on_tensors) {
  const jobs::Job& job = *member.job;
  char** slots = ON_STACK(char*, job.slots());
  for (i64 slot = 0; slot < job.reads + job.writes; slot++) slots[slot] = member.run.slots[slot];
  int bad = -1;
  return job.run(slots, member.run.params, true, on_tensors, bad);
}

// `held` is a list of the packed batch and of all that it points to.
inline Object* launch(Object* held, Object* const*, i64) {
  Batch& batch = *(Batch*)PyBytes_AsString(PyList_GetItem(held, 0));
  const threads::Team team = threads::available(1 + batch.elements / ELEMENTS_A_THREAD, batch.on_tensors);
  batch.scratch = batch.scratch_bytes ? (char*)memory::allocate(nullptr, team.size * batch.scratch_bytes) : nullptr;
  if (batch.scratch_bytes && !batch.scratch) return PyErr_NoMemory();
  void* thread_state = batch.elements >= ELEMENTS_A_THREAD ? PyEval_SaveThread() : nullptr;
  threads::run(run_tile, &batch, batch.tiles, team);
  if (thread_state) PyEval_RestoreThread(thread_state);
  memory::release(nullptr, batch.scratch, 0);
  for (i64 index = 0; index < batch.count; index++) {
    const Member& member = batch.members()[index];
    if (member.is_alone() && !run_alone(member, batch.on_tensors)) return nullptr;
  }
  return shared(None);
}

static Method launch_method = {"launch", (void*)launch, FASTCALL, nullptr};

inline bool are_independent(Extent* extents, i64 count) {
  qsort(extents, count, sizeof(Extent), [](const void* first, const void* second) {
    const char *a = ((const Extent*)first)->low, *b = ((const Extent*)second)->low;
    return (a > b) - (a < b);
  });
  char *written_end = nullptr, *end = nullptr;
  for (const Extent* extent = extents; extent < extents + count; extent++) {
    if (extent->low < (extent->is_written ? end : written_end)) return false;
    if (extent->is_written) written_end = extent->high;
    if (extent->high > end) end = extent->high;
  }
  return true;
}

// Packs the calls, each of which is (operands, params, out), into `held`. False if one needs Python, or with an
// exception set.
inline bool pack(Object* held, Object* launcher, Object* list, Object* const* options, Object* names) {
  const i64 count = PyList_Size(list);
  Object* first = PyList_GetItem(list, 0);
  const i64 reads = PyTuple_Size(PyTuple_GetItem(first, 0));
  const i64 slots = reads + PyTuple_Size(PyTuple_GetItem(launcher, calls::NO_OUTS));
  const i64 numbers = reads + PyTuple_Size(PyTuple_GetItem(first, 1));
  const i64 call_bytes = sizeof(Member) + 2 * sizeof(Extent) + 8 * (slots + numbers);
  Object* packed = PyBytes_FromStringAndSize(nullptr, sizeof(Batch) + count * call_bytes);
  const bool is_held = packed && !PyList_Append(held, packed) && !PyList_Append(held, list);
  Py_DecRef(packed);
  if (!is_held) return false;
  Batch& batch = *(Batch*)PyBytes_AsString(packed) = {count, 0, 0, 0, PyTuple_GetItem(launcher, calls::READER) != None};
  Extent *const extents = (Extent*)(batch.members() + count), *extent = extents;
  char** addresses = (char**)(extents + 2 * count);
  double* values = (double*)(addresses + count * slots);

  for (i64 index = 0; index < count; index++, addresses += slots, values += numbers) {
    Object* arguments = PyList_GetItem(list, index);
    calls::Call call(launcher, PyTuple_GetItem(arguments, 0), PyTuple_GetItem(arguments, 2));
    Object* plan = call.find_plan(addresses, values, PyTuple_GetItem(arguments, 1), options, names);
    const bool has_plan = plan && !PyList_Append(held, plan);
    Py_DecRef(plan);
    if (!has_plan) return false;
    Object* packed_spans = PyTuple_GetItem(plan, SPANS);
    const i64* spans = (const i64*)PyBytes_AsString(packed_spans);
    for (i64 slot = 0; slot < PyBytes_Size(packed_spans) / 16; slot++) {
      *extent++ = {addresses[slot] + spans[2 * slot], addresses[slot] + spans[2 * slot + 1], slot == 0};
    }
    const jobs::Job& job = jobs::Job::of(PyTuple_GetItem(plan, calls::Call::JOB));
    call.fill_slots(job, addresses);
    const steps::Step* step = job.first_step();
    batch.members()[index] = {&job, {step, addresses, values + reads, nullptr, false, -1}, batch.tiles};
    if (batch.members()[index].is_alone()) continue;
    batch.tiles += step->tiles;
    batch.elements += step->tiles * step->tile_rows * step->tile_width;
    if (job.scratch_bytes > batch.scratch_bytes) batch.scratch_bytes = job.scratch_bytes;
  }
  return are_independent(extents, extent - extents);
}

// A function that runs the calls, or None.
inline Object* prepare(Object* launcher, Object* list, Object* const* options, Object* names) {
  Object* held = PyList_New(0);
  const bool is_packed = held && PyList_Size(list) && pack(held, launcher, list, options, names);
  Object* result = is_packed ? PyCFunction_NewEx(&launch_method, held, nullptr) : PyErr_Occurred() ? nullptr : shared(None);
  return Py_DecRef(held), result;
}

}  // namespace batches
