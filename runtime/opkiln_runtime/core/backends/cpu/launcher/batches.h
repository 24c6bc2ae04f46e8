// Runs many planned calls of one kernel as one task for the threads. Each call has an `out` for every result.
#pragma once

#include "calls.h"

namespace batches {

constexpr i64 ELEMENTS_A_THREAD = 8192;

struct Member {
  Object* plan;  // which holds the step
  steps::Run run;
  i64 first_tile;
};

struct Batch {
  Member* members;
  i64 count, tiles, elements, scratch_bytes;
  char* scratch;
};

inline void run_tile(void* context, i64 tile, int thread) {
  const Batch& batch = *(Batch*)context;
  i64 low = 0;
  for (i64 high = batch.count; high - low > 1;) {
    const i64 middle = (low + high) / 2;
    (batch.members[middle].first_tile <= tile ? low : high) = middle;
  }
  steps::Run run = batch.members[low].run;
  run.scratch = batch.scratch + thread * batch.scratch_bytes;
  steps::run_tile(&run, tile - batch.members[low].first_tile, 0);
}

// Adds a call, which is (operands, params, out), or runs it at once if it has several steps. False if it needs
// Python, or with an exception set.
inline bool add(Batch& batch, Object* launcher, Object* arguments, char** slots, double* numbers, Object* const* options,
                Object* names) {
  calls::Call call(launcher, PyTuple_GetItem(arguments, 0), PyTuple_GetItem(arguments, 2));
  Object* plan = call.find_plan(slots, numbers, PyTuple_GetItem(arguments, 1), options, names);
  if (!plan) return false;
  const jobs::Job& job = jobs::Job::of(PyTuple_GetItem(plan, calls::Call::JOB));
  if (job.steps != 1 || job.temporaries) {
    Object* results = call.execute(plan);
    return Py_DecRef(plan), Py_DecRef(results), results;
  }
  call.fill_slots(job, slots);
  const steps::Step* step = job.first_step();
  batch.members[batch.count++] = {plan, {step, slots, numbers + job.reads, nullptr, false, -1}, batch.tiles};
  batch.tiles += step->tiles;
  batch.elements += step->tiles * step->tile_rows * step->tile_width;
  if (job.scratch_bytes > batch.scratch_bytes) batch.scratch_bytes = job.scratch_bytes;
  return true;
}

inline bool execute(Batch& batch, bool on_tensors) {
  const threads::Team team = threads::available(1 + batch.elements / ELEMENTS_A_THREAD, on_tensors);
  batch.scratch = batch.scratch_bytes ? (char*)memory::allocate(nullptr, team.size * batch.scratch_bytes) : nullptr;
  if (batch.scratch_bytes && !batch.scratch) return PyErr_NoMemory();
  void* thread_state = batch.elements >= ELEMENTS_A_THREAD ? PyEval_SaveThread() : nullptr;
  threads::run(run_tile, &batch, batch.tiles, team);
  if (thread_state) PyEval_RestoreThread(thread_state);
  memory::release(nullptr, batch.scratch, 0);
  return true;
}

// Gives a list of the calls that are left. The caller's list keeps every array alive.
inline Object* run(Object* launcher, Object* list, Object* const* options, Object* names) {
  const i64 count = PyList_Size(list);
  Object* left = PyList_New(0);
  if (!left || !count) return left;
  Object* first = PyList_GetItem(list, 0);
  const i64 reads = PyTuple_Size(PyTuple_GetItem(first, 0));
  const i64 slots = reads + PyTuple_Size(PyTuple_GetItem(launcher, calls::NO_OUTS));
  const i64 numbers = reads + PyTuple_Size(PyTuple_GetItem(first, 1));
  Batch batch = {(Member*)memory::allocate(nullptr, count * (sizeof(Member) + 8 * (slots + numbers)))};
  if (!batch.members) return Py_DecRef(left), PyErr_NoMemory();
  char** addresses = (char**)(batch.members + count);
  double* values = (double*)(addresses + count * slots);
  bool is_well = true;
  for (i64 index = 0; is_well && index < count; index++) {
    Object* call = PyList_GetItem(list, index);
    is_well = add(batch, launcher, call, addresses + index * slots, values + index * numbers, options, names) ||
              !(PyErr_Occurred() || PyList_Append(left, call));
  }
  is_well = is_well && execute(batch, PyTuple_GetItem(launcher, calls::READER) != None);
  for (i64 index = 0; index < batch.count; index++) Py_DecRef(batch.members[index].plan);
  memory::release(nullptr, batch.members, 0);
  return is_well ? left : (Py_DecRef(left), nullptr);
}

}  // namespace batches
