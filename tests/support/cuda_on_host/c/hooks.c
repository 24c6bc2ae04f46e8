// C entry points that forward to Python, for the tables through which CuPy's Cython modules call CUDA.
// A ctypes callback would swallow an exception; these hand it to CuPy, which lets it through to the caller.
#include "warp.h"

// From CPython's stable ABI, declared here so that its headers need not be installed.
typedef struct PyObject PyObject;
PyObject *PyObject_CallFunction(PyObject *, const char *, ...), *Py_BuildValue(const char *, ...);
long long PyLong_AsLongLong(PyObject *);
double PyFloat_AsDouble(PyObject *);
void Py_IncRef(PyObject *), Py_DecRef(PyObject *);

enum { OBJECT, INT, HANDLE, FLOAT };  // what a function returns; mirrored in hooks.py

// Every argument is an integer or a pointer, and reading more words than were passed is harmless.
#define WORDS u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h, u64 i, u64 j, u64 k
#define PASS a, b, c, d, e, f, g, h, i, j, k

static struct { PyObject *handler; int returns; } hooks[129];
static int hook_count, closed;

static PyObject *call(int hook, WORDS) {
    return closed ? Py_BuildValue("i", 0) : PyObject_CallFunction(hooks[hook].handler, "KKKKKKKKKKK", PASS);
}

static __attribute__((noinline)) s64 forward(int hook, WORDS) {
    PyObject *result = call(hook, PASS);
    if (hooks[hook].returns == OBJECT) return (s64)result;
    if (!result) return hooks[hook].returns == INT ? -1 : 0;  // the values on which Cython looks for an error
    s64 value = PyLong_AsLongLong(result);
    Py_DecRef(result);
    return value;
}

static float forward_float(WORDS) {
    PyObject *result = call(128, PASS);
    float value = result ? PyFloat_AsDouble(result) : 0;
    Py_DecRef(result);
    return value;
}

#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) \
    EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) \
    EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define DEFINE(octal) static s64 entry_##octal(WORDS) { return forward(octal, PASS); }
#define LIST(octal) entry_##octal,
SIXTY_FOUR(DEFINE, 00) SIXTY_FOUR(DEFINE, 01)
static void *const entries[] = {SIXTY_FOUR(LIST, 00) SIXTY_FOUR(LIST, 01) forward_float};

// Returns a C function that calls `handler`, or NULL when all are taken.
void *gpu_hook(PyObject *handler, int returns) {
    int hook = returns == FLOAT ? 128 : hook_count++;
    if (hook > 128 || (hook == 128) != (returns == FLOAT) || hooks[hook].handler) return 0;
    Py_IncRef(handler);
    hooks[hook].handler = handler;
    hooks[hook].returns = returns;
    return entries[hook];
}

// CuPy still frees things while the interpreter takes the handlers' modules apart.
void gpu_close_hooks(void) { closed = 1; }
