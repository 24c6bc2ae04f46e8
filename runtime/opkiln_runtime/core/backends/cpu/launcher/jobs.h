// Runs a job: the steps of one call, on operands whose addresses are known.
#pragma once

#include "memory.h"
#include "steps.h"

namespace jobs {

// False for anything but a float, or an integer that fits one.
inline bool as_double(Object* value, double& number) {
  if (value->type != &PyLong_Type && !PyType_IsSubtype(value->type, &PyFloat_Type)) return false;
  number = PyFloat_AsDouble(value);
  if (number != -1 || !PyErr_Occurred()) return true;
  return PyErr_Clear(), false;
}

inline bool as_doubles(Object* values, double* numbers) {
  for (i64 index = PyTuple_Size(values); index--;) {
    if (!as_double(PyTuple_GetItem(values, index), numbers[index])) return false;
  }
  return true;
}

// Followed by each read's default value, each temporary's offset in the workspace, and the steps.
// Slots count through the reads, the writes and the temporaries.
struct Job {
  i64 reads, writes, temporaries, steps;
  i64 temporary_bytes, scratch_bytes, threads;
  i64 is_long;  // worth releasing the GIL for

  static const Job& of(Object* packed) { return *(const Job*)PyBytes_AsString(packed); }

  i64 slots() const { return reads + writes + temporaries; }
  const double* defaults() const { return (const double*)(this + 1); }
  const i64* offsets() const { return (const i64*)(defaults() + reads); }
  const steps::Step* first_step() const { return (const steps::Step*)(offsets() + temporaries); }

  // False with an exception set, or with `bad` set to the slot in which an index was out of range.
  bool run(char** slots, const double* params, bool in_place, bool on_tensors, int& bad) const {
    const threads::Team team = threads::available(threads, on_tensors);
    const i64 bytes = temporary_bytes + team.size * scratch_bytes;
    char* workspace = bytes ? (char*)memory::allocate(nullptr, bytes) : nullptr;
    if (bytes && !workspace) return PyErr_NoMemory();
    for (i64 index = 0; index < temporaries; index++) slots[reads + writes + index] = workspace + offsets()[index];
    void* thread_state = is_long ? PyEval_SaveThread() : nullptr;
    const steps::Step* step = first_step();
    for (i64 number = 0; number < steps && bad < 0; number++, step = step->next()) {
      steps::Run run = {step, slots, params, workspace + temporary_bytes, step->stream && !in_place, -1};
      threads::run(steps::run_tile, &run, step->tiles, {int(lesser<i64>(team.size, step->threads)), team.is_borrowed});
      bad = run.bad;
    }
    if (thread_state) PyEval_RestoreThread(thread_state);
    memory::release(nullptr, workspace, 0);
    return bad < 0;
  }
};

}  // namespace jobs
