// Describes an array in main memory: one of NumPy's from its struct, and one of PyTorch's through DLPack's C interface.
#pragma once

#include "python.h"

namespace buffers {

struct Buffer {
  char* address;
  Object* scalar_type;  // NumPy's
  int rank;
  const i64 *shape, *strides;
  i64 stride_bytes;  // the unit of the strides
};

struct DLTensor {
  char* data;
  int device_kind, device, rank;
  unsigned char code, bits;
  unsigned short lanes;
  const i64 *shape, *strides;
  u64 offset;
};

struct DLPackExchangeAPI {
  unsigned major, minor;
  void* unused[4];
  int (*describe)(Object*, DLTensor*);
};

constexpr int DL_CPU = 1, DL_FLOAT = 2, DL_BFLOAT = 4;

// Reads NumPy's arrays if `parts` is None. Otherwise it is the `native_reader` of the PyTorch launcher.
class Reader {
 public:
  explicit Reader(Object* parts) : parts(parts) {}

  // False, perhaps with an exception set, for a value that Python must look at.
  bool describe(Object* value, Buffer& buffer) const {
    if (parts != None) return describe_tensor(value, buffer);
    const Array* array = (Array*)value;
    if (value->type != numpy::array_type() || array->descr->byte_order == '>') return false;
    buffer = {array->data, array->descr->scalar_type, array->rank, array->shape, array->strides, 1};
    return true;
  }

  // Of an array that the launcher has just allocated.
  bool find_address(Object* value, char*& address) const {
    if (parts == None) return address = ((Array*)value)->data, true;
    DLTensor view;
    return export_view(value, view) && (address = view.data + view.offset, true);
  }

 private:
  enum Part { EXCHANGE, TENSOR, PARAMETER, SCALAR_TYPES, DTYPE, IS_NEG, STORAGE_OFFSET, UNTYPED_STORAGE, NBYTES };
  Object* parts;

  Object* part(Part index) const { return PyTuple_GetItem(parts, index); }
  Object* call(Object* self, Part name) const { return PyObject_VectorcallMethod(part(name), &self, 1, nullptr); }

  i64 number(Object* self, Part name) const {
    Object* result = call(self, name);
    const i64 value = result ? PyLong_AsLongLong(result) : -1;
    return Py_DecRef(result), value;
  }

  bool export_view(Object* tensor, DLTensor& view) const {
    const auto* api = (DLPackExchangeAPI*)PyCapsule_GetPointer(part(EXCHANGE), "dlpack_exchange_api");
    return api && api->major == 1 && api->describe && !api->describe(tensor, &view);
  }

  bool describe_tensor(Object* tensor, Buffer& buffer) const {
    DLTensor view;
    if ((tensor->type != part(TENSOR) && tensor->type != part(PARAMETER)) || !export_view(tensor, view)) return false;
    if (view.device_kind != DL_CPU || !view.data || (view.rank && !view.strides) || !is_in_memory(tensor, view)) return false;
    buffer = {view.data + view.offset, scalar_type_of(tensor, view), view.rank, view.shape, view.strides, view.bits / 8};
    return buffer.scalar_type;
  }

  // DLPack's code and size tell the floats of 2, 4 and 8 bytes apart, which saves asking the tensor.
  Object* scalar_type_of(Object* tensor, const DLTensor& view) const {
    static Object* floats[2][9];
    Object* other = nullptr;
    const bool is_float = (view.code == DL_FLOAT || view.code == DL_BFLOAT) && view.bits >= 16 && view.bits <= 64;
    Object*& known = is_float ? floats[view.code == DL_BFLOAT][view.bits / 8] : other;
    if (known) return known;
    Object* dtype = PyObject_GetAttr(tensor, part(DTYPE));
    known = dtype ? PyDict_GetItem(part(SCALAR_TYPES), dtype) : nullptr;
    return Py_DecRef(dtype), known;
  }

  // PyTorch keeps some negatives as a flag, and gives some zeros a storage at address 0. A storage can also be
  // freed or shrunk under its tensors.
  bool is_in_memory(Object* tensor, const DLTensor& view) const {
    i64 reach = 1;
    for (int axis = 0; axis < view.rank; axis++) reach += (view.shape[axis] - 1) * view.strides[axis];
    const i64 is_negative = number(tensor, IS_NEG), first = is_negative ? -1 : number(tensor, STORAGE_OFFSET);
    const bool has_address = first >= 0 && size_t(view.data + view.offset) != size_t(first) * (view.bits / 8);
    Object* storage = has_address ? call(tensor, UNTYPED_STORAGE) : nullptr;
    const bool fits = storage && (first + reach) * (view.bits / 8) <= number(storage, NBYTES);
    return Py_DecRef(storage), fits;
  }
};

}  // namespace buffers
