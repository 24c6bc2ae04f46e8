// The CPU launcher's Python functions. Python checks a call and plans it once; after that the same call on
// other arrays of the same layout is carried out here, in about the time that NumPy takes to allocate a result.

#include "keys.h"
#include "plans.h"
#include "tensors.h"

namespace {

int detours;  // while this is not 0, every call takes Python's route

// run(operands, params, out, **options). `self` is the kernel's plans, and the function that makes them.
Object* run(Object* self, Object* const* args, i64 count, Object* names) {
  Object* key = detours || count != 3 ? nullptr : keys::Key::of(args[0], args[2], args + 3, names);
  Object* entry = key ? PyDict_GetItem(PyTuple_GetItem(self, 0), key) : nullptr;
  Py_DecRef(key);
  if (entry) {
    plans::Call call(shared(entry), args[0], args[2]);
    Object* results = call.is_plainly_safe() ? call.run(args[1]) : nullptr;
    Py_DecRef(entry);
    if (results || PyErr_Occurred()) return results;
  }
  return PyObject_Vectorcall(PyTuple_GetItem(self, 1), args, count, names);
}

Method run_method = {"run", (void*)run, FASTCALL | KEYWORDS, nullptr};

// bind((plans, general)) gives a kernel's `run`.
Object* bind(Object*, Object* const* args, i64) { return PyCFunction_NewEx(&run_method, args[0], nullptr); }

// key(operands, out, **options)
Object* key(Object*, Object* const* args, i64, Object* names) {
  Object* bytes = keys::Key::of(args[0], args[1], args + 2, names);
  return bytes ? bytes : shared(None);
}

// run(operands, params, settings, wanted=None). `self` is the entries, the general route and the library.
Object* run_tensors(Object* self, Object* const* args, i64 count) {
  const tensors::Library library(PyTuple_GetItem(self, 2));
  const bool is_plain = !detours && count >= 3 && args[0]->type == &PyTuple_Type;
  char** data = ON_STACK(char*, is_plain ? PyTuple_Size(args[0]) : 0);
  Object* key = is_plain ? tensors::key_of(library, args[0], args[2], count > 3 ? args[3] : None, data) : nullptr;
  Object* entry = shared(key ? PyDict_GetItem(PyTuple_GetItem(self, 0), key) : nullptr);
  Object* results = entry ? tensors::run(library, entry, args[0], args[1], data) : nullptr;
  Py_DecRef(key), Py_DecRef(entry);
  if (results || PyErr_Occurred()) return results;
  return PyObject_Vectorcall(PyTuple_GetItem(self, 1), args, count, nullptr);
}

Method run_tensors_method = {"run", (void*)run_tensors, FASTCALL, nullptr};

Object* bind_tensors(Object*, Object* const* args, i64) {
  return PyCFunction_NewEx(&run_tensors_method, args[0], nullptr);
}

// tensor_key(library, operands, settings, wanted)
Object* tensor_key(Object*, Object* const* args, i64) {
  char** data = ON_STACK(char*, PyTuple_Size(args[1]));
  Object* key = tensors::key_of(tensors::Library(args[0]), args[1], args[2], args[3], data);
  return key || PyErr_Occurred() ? key : shared(None);
}

// execute(plan, operands, params, out), all checked, gives the results, or the place of a bad index operand.
Object* execute(Object*, Object* const* args, i64) {
  plans::Call call(args[0], args[1], args[3]);
  Object* results = call.run(args[2]);
  return results || PyErr_Occurred() ? results : PyLong_FromLongLong(call.bad);
}

Object* hold(Object*, Object* const* args, i64) { return guards::hold(args[0]); }
Object* saved_near(Object*, Object* const* args, i64) { return guards::saved_near((Array*)args[0]); }

Object* detour(Object*, Object* const* args, i64) {
  detours = int(PyLong_AsLongLong(args[0]));
  return shared(None);
}

Object* set_threads(Object*, Object* const* args, i64) {
  threads::limit = int(lesser<i64>(PyLong_AsLongLong(args[0]), threads::MOST));
  return shared(None);
}

Object* forget_threads(Object*, Object* const*, i64) { return threads::forget(), shared(None); }

// pooled(function, *arguments)
Object* pooled(Object*, Object* const* args, i64 count) {
  return memory::with_pool([&] { return PyObject_Vectorcall(args[0], args + 1, count - 1, nullptr); });
}

// Empties the buffer pool, and gives the bytes that it held.
Object* release_memory(Object*, Object* const*, i64) {
  const size_t bytes = memory::spare.size;
  memory::shrink_to(0);
  return PyLong_FromLongLong(bytes);
}

Method methods[] = {
    {"bind", (void*)bind, FASTCALL, nullptr},
    {"key", (void*)key, FASTCALL | KEYWORDS, nullptr},
    {"bind_tensors", (void*)bind_tensors, FASTCALL, nullptr},
    {"tensor_key", (void*)tensor_key, FASTCALL, nullptr},
    {"execute", (void*)execute, FASTCALL, nullptr},
    {"hold", (void*)hold, FASTCALL, nullptr},
    {"saved_near", (void*)saved_near, FASTCALL, nullptr},
    {"detour", (void*)detour, FASTCALL, nullptr},
    {"set_threads", (void*)set_threads, FASTCALL, nullptr},
    {"forget_threads", (void*)forget_threads, FASTCALL, nullptr},
    {"pooled", (void*)pooled, FASTCALL, nullptr},
    {"release_memory", (void*)release_memory, FASTCALL, nullptr},
};

}  // namespace

// Fills `functions`, a dict. Gives 0 with an exception set if it cannot.
extern "C" __attribute__((visibility("default"))) int opkiln_start(Object* functions, Object* numpy_api,
                                                                   Object* like_type, size_t pool_bytes) {
  numpy::table = (void**)PyCapsule_GetPointer(numpy_api, nullptr);
  keys::like_type = shared(like_type);
  memory::cap = pool_bytes;
  memory::handler_capsule = PyCapsule_New(&memory::handler, "mem_handler", nullptr);
  guards::counts = guards::counts ? guards::counts : PyDict_New();
  if (!numpy::table || !memory::handler_capsule || !guards::counts) return 0;
  for (Method& method : methods) {
    Object* function = PyCFunction_NewEx(&method, nullptr, nullptr);
    if (!function || PyDict_SetItemString(functions, method.name, function)) return 0;
    Py_DecRef(function);
  }
  return 1;
}
