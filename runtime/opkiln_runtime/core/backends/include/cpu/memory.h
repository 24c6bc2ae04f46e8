// Moves LANES elements of any size, or the first few of them, between memory and registers, unconverted.
#pragma once

#include "cpu/lanes.h"

// The lanes of `a` and then of `b`, in the given order. `Indices` is a vector of integers of their size.
#ifdef __clang__
#define OK_SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define OK_SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
#endif

namespace ok::detail {

template <class T, int count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(count * sizeof(T))));
};
template <class T, int count = LANES>
using Vector = typename VectorOf<T, count>::Type;

// The same leading bytes as another type, cut short or filled up with zeros.
template <class To, class From>
OK_FN To resize(const From& from) {
  To to = {};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

// The smallest register that holds `size` bytes.
template <int size>
using Register = Vector<i32, (size < 16 ? 16 : size) / 4>;

#if OK_AVX512
// Tells the compiler which memory an assembly statement may touch.
template <int size>
struct __attribute__((may_alias)) Span {
  char bytes[size];
};
#elif OK_AVX2
// These move the words whose mask is set.
OK_FN Register<16> read_masked(const void* from, Register<16> mask) {
  return __builtin_ia32_maskloadd((const Register<16>*)from, mask);
}
OK_FN Register<32> read_masked(const void* from, Register<32> mask) {
  return __builtin_ia32_maskloadd256((const Register<32>*)from, mask);
}
OK_FN void write_masked(void* to, Register<16> mask, Register<16> words) {
  __builtin_ia32_maskstored((Register<16>*)to, mask, words);
}
OK_FN void write_masked(void* to, Register<32> mask, Register<32> words) {
  __builtin_ia32_maskstored256((Register<32>*)to, mask, words);
}
#endif

template <class T, int lanes = LANES>
OK_FN Vector<T, lanes> read(const void* from) {
  Vector<T, lanes> values;
  __builtin_memcpy(&values, from, sizeof values);
  return values;
}

template <class Values>
OK_FN void write(void* to, Values values) {
  __builtin_memcpy(to, &values, sizeof values);
}

// The first `count` elements, then zeros. The count may be 0 only for elements of 4 bytes or more.
template <class T, int lanes = LANES>
OK_FN Vector<T, lanes> read_first(const void* from, int count) {
  using Values = Vector<T, lanes>;
  const char* bytes = (const char*)from;
#if OK_AVX512
  Register<sizeof(Values)> raw;
  asm("vmovdqu%c3 %1, %0%{%2%}%{z%}"
      : "=v"(raw)
      : "m"(*(const Span<sizeof(Values)>*)bytes), "Yk"(u16((1u << count) - 1)), "n"(8 * sizeof(T)));
  return resize<Values>(raw);
#else
#if OK_AVX2
  if constexpr (sizeof(T) >= 2 && sizeof(Values) >= 16) {
    using Words = Register<sizeof(Values)>;
    const Words raw = read_masked(bytes, counting<Words>() < int(count * sizeof(T) / 4));
    if constexpr (sizeof(T) == 2) {  // the mask counts pairs, which may leave one element over
      T last;
      __builtin_memcpy(&last, bytes + 2 * (count - 1), 2);
      return counting<Values>() == T(count - 1) ? last + Values{} : (Values)raw;
    }
    return (Values)raw;
  }
#endif
  Values values = {};
#pragma GCC unroll 8
  for (int i = 0; i < lanes; i++) {
    T value;
    if (i < count) {
      __builtin_memcpy(&value, bytes + i * sizeof(T), sizeof(T));
      values[i] = value;
    }
  }
  return values;
#endif
}

template <class Values>
OK_FN void write_first(void* to, Values values, int count) {
  constexpr int size = sizeof(values[0]);
#if OK_AVX512
  auto* span = (Span<sizeof(Values)>*)to;
  static_assert(sizeof *span == sizeof values, "clang takes no operand whose type it has not yet completed");
  asm("vmovdqu%c3 %1, %0%{%2%}"
      : "+m"(*span)
      : "v"(resize<Register<sizeof(Values)>>(values)), "Yk"(u16((1u << count) - 1)), "n"(8 * size));
#else
#if OK_AVX2
  if constexpr (sizeof(Values) >= 16) {
    using Words = Register<sizeof(Values)>;
    write_masked(to, counting<Words>() < count * size / 4, (Words)values);
    if constexpr (size == 2) write((char*)to + 2 * (count - 1), values[count - 1]);
    return;
  }
#endif
#pragma GCC unroll 8
  for (int i = 0; i < int(sizeof(Values)) / size; i++) {
    if (i < count) write((char*)to + i * size, values[i]);
  }
#endif
}

// Writes past the cache, to an address that is a multiple of the size.
template <class Values>
OK_FN void write_streaming(void* to, Values values) {
#if OK_NEON
  write(to, values);
#else
  using Lanes = Vector<float, sizeof(Values) / 4>;
  if constexpr (sizeof(Values) < 16) write(to, values);
#ifdef __clang__
  if constexpr (sizeof(Values) >= 16) __builtin_nontemporal_store((Lanes)values, (Lanes*)to);
#else
  if constexpr (sizeof(Values) == 16) __builtin_ia32_movntps((float*)to, (Lanes)values);
  if constexpr (sizeof(Values) == 32) __builtin_ia32_movntps256((float*)to, (Lanes)values);
  if constexpr (sizeof(Values) == 64) __builtin_ia32_movntps512((float*)to, (Lanes)values);
#endif
#endif
}

}  // namespace ok::detail
