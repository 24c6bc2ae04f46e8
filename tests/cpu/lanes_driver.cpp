// Runs one function of the kernel headers over arrays, for test_lanes.py.
//
// Standard input holds requests: a 32-byte name, three 64-bit numbers (elements, lanes to use, bytes of
// data), then the data. Each answer is its size, then its bytes. It is a program and not a library so
// that an emulator can run it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cpu/lanes.h"
#include "cpu/storage.h"
#include "maths.h"

namespace ok {

struct Request {
  char name[32];
  i64 elements, count, size;
};

static Request request;
static char *input, *output;
static char* cliff;  // touching this address or the page after it ends the program

static bool asks(const char* name, const char* type = "") {
  size_t length = strlen(name);
  return strncmp(request.name, name, length) == 0 && strcmp(request.name + length, type) == 0;
}

// The compositions are spelled as the generator spells them.
OK_FN F sigmoid(F x) {
  F e = exp_negative(-abs(x)), r = div_normal(num(1), num(1) + e);
  return where(x < num(0), e * r, r);
}

OK_FN F tanh(F x) {
  F m = expm1_negative(num(-2) * abs(x));
  return copysign(div_normal(m, num(2) + m), x);
}

OK_FN F softplus(F x) { return where(x < num(0), num(0), x) + log1p_unit(exp_negative(-abs(x))); }

OK_FN F gelu(F x) {
  F tail = normal_tail(abs(x)), ndtr = where(x < num(0), tail, num(1) - tail);
  return zero_where_zero(x, ndtr) * ndtr;
}

using Function = F (*)(F, F);

static Function find_function() {
#define CASE(name, expression) \
  if (asks(name)) return [](F x, [[maybe_unused]] F y) { return expression; };
#define UNARY(name) CASE(#name, name(x))
#define BINARY(name) CASE(#name, name(x, y))
  UNARY(abs) UNARY(sign) UNARY(sqrt) UNARY(rsqrt) UNARY(floor) UNARY(round)
  UNARY(exp) UNARY(expm1) UNARY(exp_negative) UNARY(expm1_negative)
  UNARY(log) UNARY(log1p) UNARY(log1p_unit) UNARY(sin) UNARY(cos)
  UNARY(erf) UNARY(erfc) UNARY(normal_density) UNARY(normal_tail)
  UNARY(sigmoid) UNARY(tanh) UNARY(softplus) UNARY(gelu)
  UNARY(exp2) UNARY(log2) UNARY(log10) UNARY(lgamma) UNARY(digamma) UNARY(log_ndtr) UNARY(log_ndtr_derivative)
  BINARY(atan2) BINARY(mod) BINARY(floor_divide)
  UNARY(sum_lanes) UNARY(max_lanes) UNARY(min_lanes)
  BINARY(copysign) BINARY(minimum) BINARY(maximum) BINARY(zero_where_zero) BINARY(div) BINARY(pow)
  CASE("lane_numbers", lane_numbers() + num(0) * x)
  CASE("first_lanes", where(first_lanes(int(x[0])), num(1), num(0)))
  CASE("lane_is", where(lane_is(i64(x[0]) + i64(y[0])), num(1), num(0)))
  CASE("any", where(truth(any(x > y)), num(1), num(0)))
  CASE("logic", where(((x < y) & !(x < num(0))) | (y == num(0)), x, y))
  return nullptr;
}

static i64 run_function(Function function) {
  const Real *x = (const Real*)input, *y = x + request.elements;
  for (i64 i = 0; i < request.elements; i += LANES) {
    store((Real*)output + i, function(load(x + i), load(y + i)));
  }
  return request.elements * sizeof(Real);
}

// Answers with all the lanes of every load. Whole loads are from odd addresses, and partial ones end at
// the cliff.
template <class T>
static i64 run_loads(const char* type) {
  bool whole = asks("load ", type), first = asks("load_first ", type);
  if (!whole && !first && !asks("load_one ", type)) return 0;
  i64 count = request.count, size = count * sizeof(T), done = 0;
  for (i64 i = 0; i < request.elements; i += count, done += LANES) {
    const T* from = (const T*)memcpy(cliff - size - whole, input + i * sizeof(T), size);
    store((Real*)output + done, whole ? load(from) : first ? load(from, count) : load_one(from));
  }
  return done * sizeof(Real);
}

// Answers with the first `count` elements of every store, placed as in run_loads.
template <class T>
static i64 run_stores(const char* type) {
  bool whole = asks("store ", type), first = asks("store_first ", type), one = asks("store_one ", type);
  if (!whole && !first && !one && !asks("stream ", type)) return 0;
  i64 size = request.count * sizeof(T), done = 0;
  T* to = (T*)(cliff - size - whole);
  for (i64 i = 0; i < request.elements; i += LANES, done += size) {
    F x = load((const Real*)input + i);
    if (whole) {
      store(to, x);
    } else if (first) {
      store(to, x, request.count);
    } else if (one) {
      store_one(to, x);
    } else {
      stream(to, x);
      stream_fence();
    }
    memcpy(output + done, (const void*)to, size);
  }
  return done;
}

template <class T>
static i64 run_pair_stores(const char* type) {
  bool streaming = asks("stream_pair ", type);
  if (!streaming && !asks("store_pair ", type)) return 0;
  i64 size = 2 * LANES * sizeof(T), done = 0;
  T* to = (T*)(cliff - size - !streaming);
  for (const Real* x = (const Real*)input; x < (const Real*)input + request.elements; x += 2 * LANES, done += size) {
    store_pair(to, load(x), load(x + LANES), streaming);
    stream_fence();
    memcpy(output + done, (const void*)to, size);
  }
  return done;
}

template <class T>
static i64 run_float_type(const char* type) {
  return run_loads<T>(type) + run_stores<T>(type) + run_pair_stores<T>(type);
}

static i64 answer() {
  if (asks("lanes")) return LANES;
  if (Function function = find_function()) return run_function(function);
  return run_float_type<f16>("float16") + run_float_type<bf16>("bfloat16") +
         run_float_type<float>("float32") + run_float_type<double>("float64") + run_loads<bool>("bool") +
         run_loads<i8>("int8") + run_loads<i16>("int16") + run_loads<i32>("int32") + run_loads<i64>("int64") +
         run_loads<u8>("uint8") + run_loads<u16>("uint16") + run_loads<u32>("uint32") +
         run_loads<u64>("uint64");
}

}  // namespace ok

int main() {
  using namespace ok;
  long page = sysconf(_SC_PAGESIZE);
  cliff = (char*)mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
  if (mprotect(cliff, page, PROT_NONE) != 0) return 1;
  while (fread(&request, sizeof request, 1, stdin) == 1) {
    input = (char*)malloc(request.size + 1);
    output = (char*)calloc(request.elements + 1, sizeof(F));
    if (i64(fread(input, 1, request.size, stdin)) != request.size) return 1;
    i64 size = answer();
    fwrite(&size, sizeof size, 1, stdout);
    fwrite(output, 1, size, stdout);
    fflush(stdout);
    free(input);
    free(output);
  }
}
