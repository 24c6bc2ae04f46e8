// Carries out a plan: allocates the results, finds the operands and runs the steps.
#pragma once

#include "guards.h"
#include "memory.h"
#include "steps.h"

namespace plans {

inline bool as_double(Object* value, double& number) {
  if (value->type != &PyLong_Type && !PyType_IsSubtype(value->type, &PyFloat_Type)) return false;
  number = PyFloat_AsDouble(value);
  if (number != -1 || !PyErr_Occurred()) return true;
  return PyErr_Clear(), false;
}

// Followed by its shape and its strides. A result that is not wanted has a negative size.
struct Buffer {
  i64 bytes, rank;

  const i64* shape() const { return (const i64*)(this + 1); }
  const Buffer* next() const { return (const Buffer*)(shape() + 2 * rank); }
};

// Followed by a number for each operand (its value if the call gives None), the results' buffers, the
// workspace offset of each temporary, and the steps. Slots count through operands, results and temporaries.
struct Plan {
  i64 operands, results, temporaries, steps;
  i64 temporary_bytes, scratch_bytes, threads, is_long, allows_in_place;

  static const Plan& of(Object* entry) { return *(const Plan*)PyBytes_AsString(PyTuple_GetItem(entry, 0)); }

  i64 slots() const { return operands + results + temporaries; }
  const double* presets() const { return (const double*)(this + 1); }
  const Buffer* buffers() const { return (const Buffer*)(presets() + operands); }

  // Fills `numbers` with one for each operand and then the params, and points the operands' slots at them.
  bool read_numbers(Object* given, Object* params, double* numbers, char** slots) const {
    for (i64 place = PyTuple_Size(params); place--;) {
      if (!as_double(PyTuple_GetItem(params, place), numbers[operands + place])) return false;
    }
    for (i64 place = 0; place < operands; place++) {
      Object* operand = PyTuple_GetItem(given, place);
      numbers[place] = presets()[place], slots[place] = (char*)&numbers[place];
      const bool is_number = operand->type == &PyFloat_Type || operand->type == &PyLong_Type;
      if (is_number && !as_double(operand, numbers[place])) return false;
    }
    return true;
  }

  // False with an exception set, or with `bad` set to the operand in which an index was out of range.
  bool run_steps(char** slots, const double* params, bool in_place, int& bad) const {
    const Buffer* buffer = buffers();
    for (i64 place = 0; place < results; place++) buffer = buffer->next();
    const i64* offsets = (const i64*)buffer;
    const int team = threads::available(threads);
    const i64 bytes = temporary_bytes + team * scratch_bytes;
    char* workspace = bytes ? (char*)memory::allocate(nullptr, bytes) : nullptr;
    if (bytes && !workspace) return PyErr_NoMemory();
    for (i64 place = 0; place < temporaries; place++) slots[operands + results + place] = workspace + offsets[place];
    void* thread_state = is_long ? PyEval_SaveThread() : nullptr;
    const steps::Step* step = (const steps::Step*)(offsets + temporaries);
    for (i64 number = 0; number < steps && bad < 0; number++, step = step->next()) {
      steps::Run run = {step, slots, params, workspace + temporary_bytes, step->stream && !in_place, -1};
      threads::run(steps::run_tile, &run, step->tiles, int(lesser<i64>(team, step->threads)));
      bad = run.bad;
    }
    if (thread_state) PyEval_RestoreThread(thread_state);
    memory::release(nullptr, workspace, 0);
    return bad < 0;
  }
};

inline bool extents_meet(const Array* a, const Array* b) {
  const char *low[2], *high[2];
  for (int side = 0; side < 2; side++) {
    const Array* array = side ? b : a;
    low[side] = array->data, high[side] = array->data + array->descr->item_size;
    for (int axis = 0; axis < array->rank; axis++) {
      const i64 reach = (array->shape[axis] - 1) * array->strides[axis];
      (reach < 0 ? low[side] : high[side]) += reach;
    }
  }
  return low[0] < high[1] && low[1] < high[0];
}

inline bool coincide(const Array* a, const Array* b) {
  bool same = a->data == b->data && a->rank == b->rank && a->descr->item_size == b->descr->item_size;
  for (int axis = 0; same && axis < a->rank; axis++) {
    same = a->shape[axis] == b->shape[axis] && a->strides[axis] == b->strides[axis];
  }
  return same;
}

class Call {
 public:
  Call(Object* entry, Object* operands, Object* out)
      : plan(Plan::of(entry)), entry(entry), operands(operands), out(out) {}

  // Whether each `out` can be written without a closer look: it is its own memory, or exactly an operand's.
  bool is_plainly_safe() {
    for (i64 place = 0; out != None && place < plan.results; place++) {
      Array* result = given(place);
      if (!result) continue;
      if (!(result->flags & WRITEABLE) || guards::is_near_saved(result)) return false;
      for (i64 other = 0; other < plan.operands; other++) {
        const Array* operand = guards::as_array(PyTuple_GetItem(operands, other));
        if (!operand || !extents_meet(result, operand)) continue;
        if (!plan.allows_in_place || !coincide(result, operand)) return false;
        in_place = true;
      }
      for (i64 other = 0; other < place; other++) {
        if (given(other) && extents_meet(result, given(other))) return false;
      }
    }
    return true;
  }

  // The results. Or null: with an exception set, with `bad` set, or for a number that needs a closer look.
  Object* run(Object* params) {
    double* numbers = ON_STACK(double, plan.operands + PyTuple_Size(params));
    char** slots = ON_STACK(char*, plan.slots());
    if (!plan.read_numbers(operands, params, numbers, slots)) return nullptr;
    for (i64 place = 0; place < plan.operands; place++) {
      Object* operand = PyTuple_GetItem(operands, place);
      if (operand->type == numpy::array_type()) slots[place] = ((Array*)operand)->data;
    }
    Object* results = plan.results > 1 ? PyTuple_New(plan.results) : None;
    const Buffer* buffer = plan.buffers();
    for (i64 place = 0; results && place < plan.results; place++, buffer = buffer->next()) {
      Object* result = make_result(place, *buffer);
      if (result && result != None) slots[plan.operands + place] = ((Array*)result)->data;
      if (plan.results == 1) {
        results = result;
      } else if (!result || PyTuple_SetItem(results, place, result)) {
        return Py_DecRef(results), nullptr;
      }
    }
    if (results && plan.run_steps(slots, numbers + plan.operands, in_place, bad)) return results;
    return Py_DecRef(results), nullptr;
  }

  int bad = -1;

 private:
  const Plan& plan;
  Object *entry, *operands, *out;
  bool in_place = false;

  Array* given(i64 place) const {
    return guards::as_array(out->type == &PyTuple_Type ? PyTuple_GetItem(out, place) : out);
  }

  Object* make_result(i64 place, const Buffer& buffer) const {
    if (buffer.bytes < 0) return shared(None);
    if (out != None && given(place)) return shared(given(place));
    Object* descr = PyTuple_GetItem(PyTuple_GetItem(entry, 1), place);
    const i64* strides = buffer.shape() + buffer.rank;
    return memory::new_array(descr, buffer.bytes, int(buffer.rank), buffer.shape(), strides, int(place));
  }
};

}  // namespace plans
