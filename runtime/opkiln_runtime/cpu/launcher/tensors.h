// Carries out a plan on PyTorch's CPU tensors, which it reads through DLPack's C interface.
// Whatever needs a closer look is left to Python, with no exception set.
#pragma once

#include "keys.h"
#include "plans.h"

namespace tensors {

struct View {  // DLTensor
  char* data;
  int device_kind, device, rank;
  unsigned char code, bits;
  unsigned short lanes;
  const i64 *shape, *strides;
  u64 offset;
};

struct Exchange {  // DLPackExchangeAPI
  unsigned major, minor;
  void* unused[4];
  int (*describe)(Object*, View*);
};

constexpr int ON_CPU = 1;

// The tuple in which torch/shortcut.py hands over what is needed of PyTorch.
class Library {
 public:
  explicit Library(Object* parts)
      : parts(parts), exchange(*(Exchange*)PyCapsule_GetPointer(part(EXCHANGE), "dlpack_exchange_api")) {}

  bool is_tensor(Object* value) const { return value->type == part(TENSOR) || value->type == part(PARAMETER); }

  bool describe(Object* tensor, View& view) const {
    const bool known = exchange.major == 1 && exchange.describe && !exchange.describe(tensor, &view);
    return known && view.device_kind == ON_CPU && view.data && (view.strides || !view.rank);
  }

  // PyTorch keeps some negatives as a flag, and gives some zeros a storage at address 0. A storage can also be
  // freed or shrunk under its tensors.
  bool is_in_memory(Object* tensor, const View& view) const {
    i64 reach = 1;
    for (int axis = 0; axis < view.rank; axis++) reach += (view.shape[axis] - 1) * view.strides[axis];
    const i64 is_negative = number(tensor, IS_NEG), first = is_negative ? -1 : number(tensor, STORAGE_OFFSET);
    const bool has_address = first >= 0 && size_t(view.data + view.offset) != size_t(first) * (view.bits / 8);
    Object* storage = has_address ? call(tensor, UNTYPED_STORAGE) : nullptr;
    const bool fits = storage && (first + reach) * (view.bits / 8) <= number(storage, NBYTES);
    return Py_DecRef(storage), fits;
  }

  Object* allocate(Object* arguments) const { return PyObject_CallObject(part(EMPTY), arguments); }

 private:
  enum Part { EXCHANGE, TENSOR, PARAMETER, EMPTY, IS_NEG, STORAGE_OFFSET, UNTYPED_STORAGE, NBYTES };
  Object* parts;
  const Exchange& exchange;

  Object* part(Part place) const { return PyTuple_GetItem(parts, place); }
  Object* call(Object* self, Part name) const { return PyObject_VectorcallMethod(part(name), &self, 1, nullptr); }

  i64 number(Object* self, Part name) const {
    Object* result = call(self, name);
    const i64 value = result ? PyLong_AsLongLong(result) : -1;
    return Py_DecRef(result), value;
  }
};

// The key of a call, or null. Notes where each tensor's data is.
inline Object* key_of(const Library& library, Object* operands, Object* settings, Object* wanted, char** data) {
  keys::Key key;
  bool plain = true;
  for (i64 place = 0; plain && place < PyTuple_Size(operands); place++) {
    Object* value = PyTuple_GetItem(operands, place);
    View view = {};
    if (library.is_tensor(value)) {
      plain = library.describe(value, view) && library.is_in_memory(value, view) &&
              key.add_layout(view.code << 8 | view.bits, view.rank, view.shape, view.strides);
    } else {
      plain = key.add(value, true);
    }
    data[place] = view.data + view.offset;
  }
  Object* layouts = key.bytes(plain);
  Object* whole = layouts ? PyTuple_Pack(3, layouts, settings, wanted) : nullptr;
  return Py_DecRef(layouts), whole;
}

// A list of new tensors, or null. `entry` is a plan, and for each result None or the arguments that allocate it.
inline Object* run(const Library& library, Object* entry, Object* operands, Object* params, char* const* data) {
  const plans::Plan& plan = plans::Plan::of(entry);
  double* numbers = ON_STACK(double, plan.operands + PyTuple_Size(params));
  char** slots = ON_STACK(char*, plan.slots());
  if (!plan.read_numbers(operands, params, numbers, slots)) return nullptr;
  for (i64 place = 0; place < plan.operands; place++) {
    if (data[place]) slots[place] = data[place];
  }
  Object* results = PyList_New(0);
  bool ready = results;
  for (i64 place = 0; ready && place < plan.results; place++) {
    Object* arguments = PyTuple_GetItem(PyTuple_GetItem(entry, 1), place);
    Object* result = arguments == None ? shared(None) : library.allocate(arguments);
    View view = {};
    ready = result && (result == None || library.describe(result, view)) && !PyList_Append(results, result);
    slots[plan.operands + place] = view.data + view.offset;
    Py_DecRef(result);
  }
  int bad = -1;
  if (ready && plan.run_steps(slots, numbers + plan.operands, false, bad)) return results;
  return Py_DecRef(results), nullptr;
}

}  // namespace tensors
