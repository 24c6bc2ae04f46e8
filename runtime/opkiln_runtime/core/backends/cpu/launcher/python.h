// The parts of Python's and NumPy's binary interfaces that the launcher uses. They are declared here because
// users have a compiler but often not those headers. All of it is frozen: Python's stable ABI, and the array
// layout and function table that NumPy has kept since 2.0. `_check_layouts` in native.py checks them at start-up.
#pragma once

using i64 = long long;
using u64 = unsigned long long;
using size_t = decltype(sizeof 0);

struct Object {
  char header[OK_OBJECT_BYTES - sizeof(void*)];  // the reference count, whose layout Python may change
  Object* type;
};

struct Descr : Object {
  Object* scalar_type;
  char kind, code, byte_order, old_flags;
  int type_number;
  u64 flags;
  i64 item_size;
};

struct Array : Object {
  char* data;
  int rank;
  i64 *shape, *strides;
  Object* base;
  Descr* descr;
  int flags;
};

constexpr int WRITEABLE = 0x400, MOST_AXES = 64;

struct Method {
  const char* name;
  void* function;
  int flags;
  const char* doc;
};

constexpr int FASTCALL = 0x80, KEYWORDS = 0x2;

extern "C" {
extern Object _Py_NoneStruct;
extern Object PyDict_Type, PyFloat_Type, PyLong_Type, PyTuple_Type;

void Py_IncRef(Object*);
void Py_DecRef(Object*);
int PyType_IsSubtype(Object*, Object*);
Object* PyErr_Occurred();
void PyErr_Clear();
void PyErr_Fetch(Object**, Object**, Object**);
void PyErr_Restore(Object*, Object*, Object*);
Object* PyErr_NoMemory();
Object* PyObject_Vectorcall(Object*, Object* const*, size_t, Object*);
Object* PyObject_VectorcallMethod(Object*, Object* const*, size_t, Object*);
Object* PyObject_GetAttr(Object*, Object*);
Object* PyObject_GetAttrString(Object*, const char*);
Object* PyCFunction_NewEx(Method*, Object*, Object*);
double PyFloat_AsDouble(Object*);
i64 PyLong_AsLongLong(Object*);
Object* PyLong_FromLongLong(i64);
Object* PyBytes_FromStringAndSize(const char*, i64);
char* PyBytes_AsString(Object*);
i64 PyBytes_Size(Object*);
Object* PyTuple_New(i64);
i64 PyTuple_Size(Object*);
Object* PyTuple_GetItem(Object*, i64);
int PyTuple_SetItem(Object*, i64, Object*);
Object* PySequence_Tuple(Object*);
Object* PyList_New(i64);
i64 PyList_Size(Object*);
Object* PyList_GetItem(Object*, i64);
int PyList_Append(Object*, Object*);
Object* PyDict_New();
i64 PyDict_Size(Object*);
Object* PyDict_GetItem(Object*, Object*);
Object* PyDict_GetItemWithError(Object*, Object*);
Object* PyDict_GetItemString(Object*, const char*);
int PyDict_SetItem(Object*, Object*, Object*);
int PyDict_SetItemString(Object*, const char*, Object*);
int PyDict_DelItem(Object*, Object*);
Object* PyCapsule_New(void*, const char*, void (*)(Object*));
void* PyCapsule_GetPointer(Object*, const char*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
unsigned long PyThread_start_new_thread(void (*)(void*), void*);
unsigned long PyThread_get_thread_native_id();
void* PyThread_allocate_lock();
int PyThread_acquire_lock(void*, int);
void PyThread_release_lock(void*);

struct Timespec {
  i64 seconds, nanoseconds;
};
int timespec_get(Timespec*, int);
int sched_yield();
int sched_getcpu();
int sched_getaffinity(int, size_t, void*);
int sched_setaffinity(int, size_t, const void*);
void* malloc(size_t);
int posix_memalign(void**, size_t, size_t);
void free(void*);
void qsort(void*, size_t, size_t, int (*)(const void*, const void*));
int madvise(void*, size_t, int);
}

#define None (&_Py_NoneStruct)

namespace numpy {

static void** table;

inline Object* array_type() { return (Object*)table[2]; }

inline Array* new_array(Object* descr, int rank, const i64* shape, const i64* strides) {
  using NewFromDescr = Array*(Object*, Object*, int, const i64*, const i64*, void*, int, Object*);
  Py_IncRef(descr);
  return ((NewFromDescr*)table[94])(array_type(), descr, rank, shape, strides, nullptr, 0, nullptr);
}

// Gives the allocator that was in use.
inline Object* set_allocator(Object* allocator) { return ((Object * (*)(Object*)) table[304])(allocator); }

}  // namespace numpy

inline Object* shared(Object* object) {
  Py_IncRef(object);
  return object;
}

template <class T>
inline T lesser(T a, T b) {
  return a < b ? a : b;
}

#define ON_STACK(type, count) ((type*)__builtin_alloca(sizeof(type) * ((count) + 1)))
