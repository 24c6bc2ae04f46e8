// The key under which a call's plan is kept: everything about its arguments but their addresses and values.
#pragma once

#include "python.h"

namespace keys {

static Object* like_type;  // stands for an array of which only the shape and dtype matter

class Key {
 public:
  // Null, with no exception set, if an argument is not in its plainest form.
  static Object* of(Object* operands, Object* out, Object* const* options, Object* names) {
    Key key;
    bool plain = key.add(operands, true) && key.add(out, true);
    for (i64 place = names ? PyTuple_Size(names) : 0; plain && place--;) {
      plain = key.add(PyTuple_GetItem(names, place), false) && key.add(options[place], false);
    }
    return key.bytes(plain);
  }

  Object* bytes(bool plain) const {
    Object* made = plain ? PyBytes_FromStringAndSize((const char*)words, size * sizeof(i64)) : nullptr;
    if (!made) PyErr_Clear();
    return made;
  }

  __attribute__((noinline)) bool add_layout(i64 dtype, int rank, const i64* shape, const i64* strides) {
    bool fits = put(ARRAY + 8 * rank) && put(dtype);
    for (int axis = 0; axis < rank; axis++) fits = fits && put(shape[axis]) && put(strides[axis]);
    return fits;
  }

  __attribute__((noinline)) bool add(Object* value, bool is_operand, int depth = 0) {
    Object* type = value->type;
    if (type == numpy::array_type()) {
      const Array* array = (Array*)value;
      const bool fits = is_operand && array->descr->byte_order != '>';
      return fits && add_layout(i64(array->descr->scalar_type), array->rank, array->shape, array->strides);
    }
    if (value == None) return put(i64(value));
    if ((type == &PyTuple_Type && (!is_operand || !depth)) || type == like_type) {
      const i64 count = PyTuple_Size(value);
      bool fits = depth < 3 && put((type == like_type ? LIKE : TUPLE) + 8 * count);
      for (i64 place = 0; fits && place < count; place++) {
        fits = add(PyTuple_GetItem(value, place), is_operand && type != like_type, depth + 1);
      }
      return fits;
    }
    if (is_operand) return (type == &PyFloat_Type || type == &PyLong_Type) && put(NUMBER);
    if (type == &PyLong_Type) return put(INTEGER) && put(PyLong_AsLongLong(value)) && !PyErr_Occurred();
    if (type == &PyUnicode_Type) return add_text(value);
    // A plan keeps its options alive, so no other object can take their addresses.
    if (value == &_Py_TrueStruct || value == &_Py_FalseStruct || type == &PyType_Type) return put(i64(value));
    return PyType_IsSubtype(type, numpy::descr_type()) && put(DTYPE) && add_dtype((Descr*)value);
  }

 private:
  static constexpr i64 MOST_WORDS = 1024;
  enum Tag { NUMBER = 1, INTEGER, TEXT, TUPLE, LIKE, DTYPE, ARRAY };
  i64 words[MOST_WORDS], size = 0;

  bool put(i64 word) { return size < MOST_WORDS && (words[size++] = word, true); }

  bool add_dtype(const Descr* descr) { return descr->byte_order != '>' && put(i64(descr->scalar_type)); }

  bool add_text(Object* value) {
    i64 length, text[2] = {};
    const char* bytes = PyUnicode_AsUTF8AndSize(value, &length);
    if (!bytes || length > i64(sizeof text)) return false;
    for (i64 place = 0; place < length; place++) ((char*)text)[place] = bytes[place];
    return put(TEXT + 8 * length) && put(text[0]) && put(text[1]);
  }
};

}  // namespace keys
