// Repeats a planned call on main memory. These are the steps of `Launcher._run` in Python, with the same key.
// Whatever needs a closer look is left to that method.
#pragma once

#include "buffers.h"
#include "guards.h"
#include "jobs.h"

namespace calls {

static Object* like_type;

struct Hazard {
  i64 out, other, low, high, may_coincide;
};

// What `Launcher` binds: its plans, its `_run`, its reader, and a None for each result.
enum Part { PLANS, FALLBACK, READER, NO_OUTS };

class Call {
 public:
  Call(Object* launcher, Object* operands, Object* out)
      : launcher(launcher), reader(part(READER)), operands(operands), out(out), reads(PyTuple_Size(operands)),
        writes(PyTuple_Size(part(NO_OUTS))) {}

  enum PlanField { JOB, ALLOCATORS, HAZARDS };

  // The results. Null with an exception set, or with none if Python must take over.
  Object* run(Object* params, Object* const* options, Object* names) {
    char** addresses = ON_STACK(char*, reads + writes);
    double* numbers = ON_STACK(double, reads + PyTuple_Size(params));
    Object* plan = find_plan(addresses, numbers, params, options, names);
    Object* results = plan ? execute(plan) : nullptr;
    return Py_DecRef(plan), results;
  }

  // A new reference to the plan, if the call can run as it is. Fills the two arrays.
  Object* find_plan(char** own_addresses, double* own_numbers, Object* params, Object* const* options, Object* names) {
    if (out != None && writes > 1 && (out->type != &PyTuple_Type || PyTuple_Size(out) != writes)) return nullptr;
    addresses = own_addresses, numbers = own_numbers;
    Object* key = jobs::as_doubles(params, numbers + reads) ? make_key(options, names) : nullptr;
    Object* plan = key ? PyDict_GetItemWithError(part(PLANS), key) : nullptr;
    Py_DecRef(key);
    if (!plan) return PyErr_Clear(), nullptr;
    return is_safe(PyTuple_GetItem(plan, HAZARDS)) ? shared(plan) : nullptr;
  }

  Object* execute(Object* plan) {
    const jobs::Job& job = jobs::Job::of(PyTuple_GetItem(plan, JOB));
    char** slots = ON_STACK(char*, job.slots());
    fill_slots(job, slots);
    Object* results = writes > 1 ? PyTuple_New(writes) : None;
    for (i64 index = 0; results && index < writes; index++) {
      Object* result = make_result(index, PyTuple_GetItem(PyTuple_GetItem(plan, ALLOCATORS), index), slots[reads + index]);
      if (writes == 1) {
        results = result;
      } else if (!result || PyTuple_SetItem(results, index, result)) {
        return Py_DecRef(results), nullptr;
      }
    }
    int bad = -1;
    if (results && job.run(slots, numbers + reads, in_place, part(READER) != None, bad)) return results;
    return Py_DecRef(results), nullptr;
  }

  // Where the job finds each operand. `slots` may be the addresses themselves.
  void fill_slots(const jobs::Job& job, char** slots) const {
    for (i64 slot = 0; slot < reads + writes; slot++) {
      slots[slot] = addresses[slot] || slot >= reads ? addresses[slot] : (char*)&job.defaults()[slot];
    }
  }

 private:
  enum Tag { ABSENT, NUMBER, LIKE, BUFFER };
  static constexpr i64 HOST = -1, MOST_WORDS = 1024;

  Object* launcher;
  const buffers::Reader reader;
  Object *operands, *out;
  const i64 reads, writes;
  char** addresses;  // by slot; null for an absent operand
  double* numbers;   // the value of each read that is a number, and then the params
  i64 words[MOST_WORDS], size = 0;
  bool in_place = false;

  Object* part(Part index) const { return PyTuple_GetItem(launcher, index); }
  Object* given(i64 index) const { return out == None || writes == 1 ? out : PyTuple_GetItem(out, index); }

  Object* make_key(Object* const* options, Object* names) {
    Object** values = ON_STACK(Object*, reads + writes);
    buffers::Buffer* described = ON_STACK(buffers::Buffer, reads + writes);
    for (i64 slot = 0; slot < reads + writes; slot++) {
      values[slot] = slot < reads ? PyTuple_GetItem(operands, slot) : given(slot - reads);
      described[slot].scalar_type = nullptr;
      i64 first = 0;  // an array that is updated in place comes twice, and is described once
      while (values[first] != values[slot]) first++;
      if (!add_operand(slot, values[slot], described[first])) return nullptr;
    }
    const i64 count = names ? PyTuple_Size(names) : 0;
    for (i64 index = 0; index < count; index++) {
      Object* option = options[index];
      const bool is_tuple = option->type == &PyTuple_Type;
      const i64 items = is_tuple ? PyTuple_Size(option) : 1;
      if (size + items > MOST_WORDS) return nullptr;
      for (i64 item = 0; item < items; item++) words[size++] = i64((is_tuple ? PyTuple_GetItem(option, item) : option)->type);
    }
    Object* layouts = PyBytes_FromStringAndSize((const char*)words, size * sizeof(i64));
    if (!layouts || !count) return layouts;
    Object* key = PyTuple_New(2 + count);
    if (!key) return Py_DecRef(layouts), nullptr;
    PyTuple_SetItem(key, 0, layouts), PyTuple_SetItem(key, 1, shared(names));
    for (i64 index = 0; index < count; index++) PyTuple_SetItem(key, 2 + index, shared(options[index]));
    return key;
  }

  bool add_operand(i64 slot, Object* value, buffers::Buffer& buffer) {
    constexpr int MOST_AXES = 64;
    if (size + 5 + 2 * MOST_AXES > MOST_WORDS) return false;
    addresses[slot] = nullptr;
    if (value == None) return words[size++] = ABSENT, true;
    if (slot < reads && (value->type == &PyFloat_Type || value->type == &PyLong_Type)) {
      addresses[slot] = (char*)&numbers[slot];
      return words[size++] = NUMBER, jobs::as_double(value, numbers[slot]);
    }
    if (value->type == like_type) {
      Object* shape = PyTuple_GetItem(value, 0);
      const i64 rank = PyTuple_Size(shape);
      words[size++] = LIKE, words[size++] = i64(((Descr*)PyTuple_GetItem(value, 1))->scalar_type), words[size++] = rank;
      for (i64 axis = 0; axis < lesser<i64>(rank, MOST_AXES); axis++) words[size++] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
      return rank <= MOST_AXES;
    }
    if (!(buffer.scalar_type || reader.describe(value, buffer)) || buffer.rank > MOST_AXES) return false;
    addresses[slot] = buffer.address;
    words[size++] = BUFFER, words[size++] = i64(buffer.scalar_type), words[size++] = buffer.rank;
    for (int axis = 0; axis < buffer.rank; axis++) words[size++] = buffer.shape[axis];
    for (int axis = 0; axis < buffer.rank; axis++) words[size++] = buffer.strides[axis] * buffer.stride_bytes;
    words[size++] = HOST, words[size++] = 0;
    return true;
  }

  // Whether each `out` may be written, and is its own memory or exactly an operand's.
  bool is_safe(Object* packed_hazards) {
    if (out == None) return true;
    for (i64 index = 0; index < writes; index++) {
      Array* array = guards::as_array(given(index));
      if (array && (!(array->flags & WRITEABLE) || guards::is_near_saved(array))) return false;
    }
    const Hazard* hazard = (const Hazard*)PyBytes_AsString(packed_hazards);
    for (i64 left = PyBytes_Size(packed_hazards) / sizeof(Hazard); left--; hazard++) {
      const i64 apart = addresses[hazard->out] - addresses[hazard->other];
      if (apart <= hazard->low || apart >= hazard->high) continue;
      if (apart || !hazard->may_coincide) return false;
      in_place = true;
    }
    return true;
  }

  Object* make_result(i64 index, Object* allocator, char*& address) const {
    if (allocator == None || given(index) != None) return shared(given(index));
    Object* result = PyObject_Vectorcall(allocator, nullptr, 0, nullptr);
    return !result || reader.find_address(result, address) ? result : (Py_DecRef(result), nullptr);
  }
};

}  // namespace calls
