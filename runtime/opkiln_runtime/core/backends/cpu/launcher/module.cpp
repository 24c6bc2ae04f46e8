// The CPU launcher's Python functions. Python checks a call and plans it once; after that the same call on
// other arrays of the same layout is carried out here, in about the time that NumPy takes to allocate a result.

#include "batches.h"

namespace {

using calls::Hazard, jobs::Job, memory::NewArray, steps::Operand, steps::Step;
static_assert(OK_STRUCTS_MATCH, "as structs.py packs them");

bool bypassed;

// run(operands, params, out, **options)
Object* run(Object* launcher, Object* const* args, i64 count, Object* names) {
  if (!bypassed && count == 3 && args[0]->type == &PyTuple_Type && args[1]->type == &PyTuple_Type) {
    Object* results = calls::Call(launcher, args[0], args[2]).run(args[1], args + 3, names);
    if (results || PyErr_Occurred()) return results;
  }
  return PyObject_Vectorcall(PyTuple_GetItem(launcher, calls::FALLBACK), args, count, names);
}

Method run_method = {"run", (void*)run, FASTCALL | KEYWORDS, nullptr};

// bind(launcher) gives its `run`.
Object* bind(Object*, Object* const* args, i64) { return PyCFunction_NewEx(&run_method, args[0], nullptr); }

// prepare_many(calls, **options) gives a function that runs them all, or None.
Object* prepare_many(Object* launcher, Object* const* args, i64, Object* names) {
  return batches::prepare(launcher, args[0], args + 1, names);
}

Method prepare_many_method = {"prepare_many", (void*)prepare_many, FASTCALL | KEYWORDS, nullptr};

Object* bind_many(Object*, Object* const* args, i64) { return PyCFunction_NewEx(&prepare_many_method, args[0], nullptr); }

// execute(job, values, params, on_tensors), where a value is an address or a float. Gives None, or the slot of a bad index.
Object* execute(Object*, Object* const* args, i64) {
  const Job& job = Job::of(args[0]);
  char** slots = ON_STACK(char*, job.slots());
  double* numbers = ON_STACK(double, job.reads + PyTuple_Size(args[2]));
  jobs::as_doubles(args[2], numbers + job.reads);
  for (i64 slot = 0; slot < job.reads + job.writes; slot++) {
    Object* value = PyTuple_GetItem(args[1], slot);
    const bool is_number = value->type != &PyLong_Type && jobs::as_double(value, numbers[slot]);
    slots[slot] = is_number ? (char*)&numbers[slot] : (char*)PyLong_AsLongLong(value);
  }
  int bad = -1;
  if (job.run(slots, numbers + job.reads, false, PyLong_AsLongLong(args[3]), bad)) return shared(None);
  return bad < 0 ? nullptr : PyLong_FromLongLong(bad);
}

// new_array(dtype, packed NewArray)
Object* new_array(Object*, Object* const* args, i64) {
  return memory::new_array(args[0], *(const NewArray*)PyBytes_AsString(args[1]));
}

// reads_as(view, base, dtype, scalar type, packed address, shape and strides), for a writeable big-endian int16 matrix.
// Pointers are followed only once the fields around them have proved right.
Object* reads_as(Object*, Object* const* args, i64) {
  const Array* array = (Array*)args[0];
  const i64* words = (const i64*)PyBytes_AsString(args[4]);
  bool same = array->type == numpy::array_type() && i64(array->data) == words[0] && array->rank == 2;
  same = same && array->base == args[1] && array->descr == args[2] && array->flags & WRITEABLE;
  same = same && array->descr->scalar_type == args[3] && array->descr->byte_order == '>' && array->descr->item_size == 2;
  for (int axis = 0; same && axis < 2; axis++) same = array->shape[axis] == words[1 + axis] && array->strides[axis] == words[3 + axis];
  return PyLong_FromLongLong(same);
}

Object* hold(Object*, Object* const* args, i64) { return guards::hold(args[0], args[1]); }
Object* is_intact(Object*, Object* const* args, i64) { return PyLong_FromLongLong(guards::is_intact(args[0])); }
Object* expose(Object*, Object* const* args, i64) { return guards::expose((Array*)args[0]), shared(None); }
Object* saved_near(Object*, Object* const* args, i64) { return guards::saved_near((Array*)args[0]); }

Object* bypass(Object*, Object* const* args, i64) {
  bypassed = PyLong_AsLongLong(args[0]) > 0;
  return shared(None);
}

Object* set_threads(Object*, Object* const* args, i64) {
  threads::limit = int(lesser<i64>(PyLong_AsLongLong(args[0]), threads::MOST));
  return shared(None);
}

// borrow_threads(the addresses of `threads::openmp`, packed; `threads::tensors_limit`)
Object* borrow_threads(Object*, Object* const* args, i64) {
  __builtin_memcpy(&threads::openmp, PyBytes_AsString(args[0]), sizeof threads::openmp);
  threads::tensors_limit = shared(args[1]);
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
    {"bind_many", (void*)bind_many, FASTCALL, nullptr},
    {"new_array", (void*)new_array, FASTCALL, nullptr},
    {"reads_as", (void*)reads_as, FASTCALL, nullptr},
    {"execute", (void*)execute, FASTCALL, nullptr},
    {"hold", (void*)hold, FASTCALL, nullptr},
    {"is_intact", (void*)is_intact, FASTCALL, nullptr},
    {"expose", (void*)expose, FASTCALL, nullptr},
    {"saved_near", (void*)saved_near, FASTCALL, nullptr},
    {"bypass", (void*)bypass, FASTCALL, nullptr},
    {"set_threads", (void*)set_threads, FASTCALL, nullptr},
    {"borrow_threads", (void*)borrow_threads, FASTCALL, nullptr},
    {"forget_threads", (void*)forget_threads, FASTCALL, nullptr},
    {"pooled", (void*)pooled, FASTCALL, nullptr},
    {"release_memory", (void*)release_memory, FASTCALL, nullptr},
};

}  // namespace

// Fills `functions`, a dict. Gives 0 with an exception set if it cannot.
extern "C" __attribute__((visibility("default"))) int opkiln_start(Object* functions, Object* numpy_api,
                                                                   Object* like_type, size_t pool_bytes) {
  numpy::table = (void**)PyCapsule_GetPointer(numpy_api, nullptr);
  calls::like_type = shared(like_type);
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
