// Keeps the arrays that tapes have saved read-only, and with each the array whose memory it shares. Since not
// every writer heeds that flag, it also takes their fingerprints. dispatch/guards.py says when.
//
// This is not Python because NumPy cannot make an array over another library's memory writeable again, and
// because the counting must not be interrupted by another thread or by a finaliser.
#pragma once

#include "fingerprints.h"

namespace guards {

// Followed by a fingerprint for each saved value, or 0 for none.
struct Guard {
  Object* saved;  // a tuple, of arrays among other things
  Guard *previous, *next;

  u64* fingerprints() { return (u64*)(this + 1); }
  Object* value(i64 place) const { return PyTuple_GetItem(saved, place); }
};

static Guard all = {nullptr, &all, &all};
static i64 lent;        // how many saved arrays are in memory that no array owns
static Object* counts;  // by an array's address: twice its guards, plus 1 if it was writeable before

inline Array* as_array(Object* object) {
  const bool is = object && (object->type == numpy::array_type() || PyType_IsSubtype(object->type, numpy::array_type()));
  return is ? (Array*)object : nullptr;
}

// The array whose memory this one views. NumPy's stride tricks put a plain object between the two.
inline Array* base_of(const Array* array) {
  if (!array->base || as_array(array->base)) return (Array*)array->base;
  Object* error[3];
  PyErr_Fetch(&error[0], &error[1], &error[2]);  // a guard may be released while an exception passes
  Object* fields = PyObject_GetAttrString(array->base, "__dict__");
  Array* base = fields && fields->type == &PyDict_Type ? as_array(PyDict_GetItemString(fields, "base")) : nullptr;
  Py_DecRef(fields);
  PyErr_Restore(error[0], error[1], error[2]);
  return base;
}

inline Array* owner(Array* array) {
  while (Array* base = base_of(array)) array = base;
  return array;
}

// Memory that another library has lent may be any other array's too.
inline bool is_lent(Array* array) { return owner(array)->base; }

inline Object* find(Object* by_address, Array* array) {
  if (!PyDict_Size(by_address)) return nullptr;
  Object* key = PyLong_FromLongLong(i64(array));
  Object* value = key ? PyDict_GetItem(by_address, key) : nullptr;
  return Py_DecRef(key), value;
}

inline u64 fingerprint(Array* array) {
  const u64 hash = fingerprints::of(array);
  return hash + !hash;
}

inline void count(Array* array, int change) {
  Object* key = PyLong_FromLongLong(i64(array));
  if (!key) return;
  Object* old = PyDict_GetItem(counts, key);
  const i64 state = (old ? PyLong_AsLongLong(old) : !!(array->flags & WRITEABLE)) + 2 * change;
  array->flags = state == 1 ? array->flags | WRITEABLE : array->flags & ~WRITEABLE;
  if (state > 1) {
    Object* value = PyLong_FromLongLong(state);
    if (value) PyDict_SetItem(counts, key, value);
    Py_DecRef(value);
  } else if (old) {
    PyDict_DelItem(counts, key);
  }
  Py_DecRef(key);
}

inline void count_all(Object* saved, int change) {
  for (i64 place = PyTuple_Size(saved); place--;) {
    Array* first = as_array(PyTuple_GetItem(saved, place));
    if (first && is_lent(first)) lent += change;
    for (Array* array = first; array; array = base_of(array)) {
      count(array, change);
    }
  }
}

inline void release(Object* capsule) {
  Guard* guard = (Guard*)PyCapsule_GetPointer(capsule, nullptr);
  count_all(guard->saved, -1);
  guard->previous->next = guard->next;
  guard->next->previous = guard->previous;
  Py_DecRef(guard->saved);
  free(guard);
}

// An object that guards the arrays among `values` for as long as it lives.
inline Object* hold(Object* values, Object* private_arrays) {
  Object* saved = PySequence_Tuple(values);
  if (!saved) return nullptr;
  const i64 size = PyTuple_Size(saved);
  Guard* guard = (Guard*)malloc(sizeof(Guard) + size * sizeof(u64));
  Object* capsule = guard ? PyCapsule_New(guard, nullptr, release) : PyErr_NoMemory();
  if (!capsule) return Py_DecRef(saved), free(guard), nullptr;
  *guard = {saved, &all, all.next};
  all.next = guard->next->previous = guard;
  count_all(saved, 1);
  for (i64 place = 0; place < size; place++) {
    Array* array = as_array(guard->value(place));
    guard->fingerprints()[place] = array && !find(private_arrays, owner(array)) ? fingerprint(array) : 0;
  }
  return capsule;
}

inline bool is_intact(Object* capsule) {
  Guard* guard = (Guard*)PyCapsule_GetPointer(capsule, nullptr);
  for (i64 place = PyTuple_Size(guard->saved); place--;) {
    const u64 before = guard->fingerprints()[place];
    if (before && before != fingerprint((Array*)guard->value(place))) return false;
  }
  return true;
}

// Takes the fingerprints that `hold` left out while this array was private. The newest guards come first.
inline void expose(Array* memory) {
  Object* state = find(counts, memory);
  i64 left = state ? PyLong_AsLongLong(state) / 2 : 0;
  for (Guard* guard = all.next; left && guard != &all; guard = guard->next) {
    for (i64 place = PyTuple_Size(guard->saved); place--;) {
      Array* saved = as_array(guard->value(place));
      if (!saved || owner(saved) != memory) continue;
      left--;
      if (!guard->fingerprints()[place]) guard->fingerprints()[place] = fingerprint(saved);
    }
  }
}

// Whether some saved array may overlap this one.
inline bool is_near_saved(Array* array) {
  if (!PyDict_Size(counts)) return false;
  return lent || is_lent(array) || find(counts, owner(array));
}

inline Object* saved_near(Array* array) {
  Object* found = PyList_New(0);
  if (!found || !is_near_saved(array)) return found;
  for (Guard* guard = all.next; guard != &all; guard = guard->next) {
    for (i64 place = PyTuple_Size(guard->saved); place--;) {
      Array* saved = as_array(guard->value(place));
      if (saved && (owner(saved) == owner(array) || is_lent(saved) || is_lent(array))) PyList_Append(found, saved);
    }
  }
  return found;
}

}  // namespace guards
