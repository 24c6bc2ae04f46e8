// Loads arrays of any element type as F, and stores F with one rounding. A value for an integer or
// float8 array must be one that the array can hold.
// Only `stream` asks for an aligned pointer.
#pragma once

#include "cpu/halves.h"
#include "cpu/lanes.h"
#include "cpu/memory.h"

namespace ok {
namespace detail {

using Doubles = Vector<double, OK_VECTOR_BYTES / 8>;

template <class To, class From>
OK_FN To convert(From from) {
  return __builtin_convertvector(from, To);
}

#if (OK_AVX512 || OK_AVX2) && !defined(__clang__)
// g++ would convert in two pieces and join them.
template <>
inline __attribute__((always_inline)) Doubles convert(Vector<float, OK_VECTOR_BYTES / 8> from) {
#if OK_AVX512
  return __builtin_ia32_cvtps2pd512_mask(from, Doubles{}, -1, 4);
#else
  return __builtin_ia32_cvtps2pd256(from);
#endif
}
#endif

// How elements of type T lie in memory (Raw), and the way from there to F and back.
template <class T>
struct Format {
  using Raw = T;

  OK_FN F widen(Vector<T> raw) {
    if constexpr (sizeof(T) == 1) {  // g++ has vector code only for one doubling at a time
      return Format<i16>::widen(convert<Vector<i16>>(raw));
    } else if constexpr (sizeof(T) == 2) {
      return Format<i32>::widen(convert<Vector<i32>>(raw));
    } else {
      return convert<F>(raw);
    }
  }

  OK_FN Vector<T> narrow(F x) {
    if constexpr (sizeof(T) == 1) {
      return convert<Vector<T>>(convert<Vector<i16>>(convert<Vector<i32>>(x)));
    } else {
      return convert<Vector<T>>(x);
    }
  }
};

template <>
struct Format<bool> {
  using Raw = u8;

  OK_FN F widen(Vector<u8> raw) { return at_most(Format<u8>::widen(raw), num(1)); }
  OK_FN Vector<u8> narrow(F x) { return Format<u8>::narrow(x); }
};

template <class T>
struct HalfFormat {
  using Raw = u16;

  OK_FN F widen(Vector<u16> raw) {
    return Format<float>::widen(resize<Vector<float>>(from_halves(T{}, resize<Halves>(raw))));
  }

  OK_FN Vector<u16> narrow(F x) {
#if OK_DOUBLE
    x = from_bits(round_to_odd(to_bits(x)));
#endif
    return resize<Vector<u16>>(to_halves(T{}, resize<Floats>(Format<float>::narrow(x))));
  }
};

template <>
struct Format<f16> : HalfFormat<f16> {};
template <>
struct Format<bf16> : HalfFormat<bf16> {};

// The high byte of a float16.
template <>
struct Format<e5m2> {
  using Raw = u8;

  OK_FN F widen(Vector<u8> raw) { return Format<f16>::widen(convert<Vector<u16>>(raw) << 8); }
  OK_FN Vector<u8> narrow(F x) { return convert<Vector<u8>>(Format<f16>::narrow(x) >> 8); }
};

// With one more bit of exponent, it is a float16 of 1/256 of its value. Its largest pattern is NaN.
template <>
struct Format<e4m3> {
  using Raw = u8;

  OK_FN F widen(Vector<u8> raw) {
    const auto bits = convert<Vector<u16>>(raw);
    const F x = Format<f16>::widen((bits & 0x7f) << 7 | (bits & 0x80) << 8) * num(256);
    return where(abs(x) == num(480), num(NOT_A_NUMBER), x);
  }

  OK_FN Vector<u8> narrow(F x) {
    const auto bits = Format<f16>::narrow(where(x == x, x, num(480)) * num(1. / 256));
    return convert<Vector<u8>>((bits >> 7 & 0x7f) | (bits >> 8 & 0x80));
  }
};

// Eight-byte elements under float arithmetic fill two registers, and move as two halves.
template <class T>
constexpr bool IS_WIDE = sizeof(T) > sizeof(Real);
constexpr int HALF_LANES = LANES / 2;
using HalfF = Vector<Real, HALF_LANES>;

template <class T>
OK_FN F join(Vector<T, HALF_LANES> low, Vector<T, HALF_LANES> high) {
  const HalfF both[] = {convert<HalfF>(low), convert<HalfF>(high)};
#if defined(__clang__) || OK_VECTOR_BYTES == 16 || OK_DOUBLE
  return resize<F>(both);
#elif OK_AVX512  // g++ would join them in memory, and the load would wait for both stores
  return __builtin_ia32_insertf32x8_mask(__builtin_ia32_ps512_256ps(both[0]), both[1], 1, F{}, -1);
#else
  return __builtin_ia32_vinsertf128_ps256(__builtin_ia32_ps256_ps(both[0]), both[1], 1);
#endif
}

template <class T>
OK_FN Vector<T, HALF_LANES> half_of(F x, int which) {
  return convert<Vector<T, HALF_LANES>>(read<Real, HALF_LANES>((const Real*)&x + which * HALF_LANES));
}

OK_FN int in_low_half(int count) { return count < HALF_LANES ? count : HALF_LANES; }

}  // namespace detail

template <class T>
OK_FN F load(const T* from) {
  using namespace detail;
  if constexpr (IS_WIDE<T>) {
    return join<T>(read<T, HALF_LANES>(from), read<T, HALF_LANES>(from + HALF_LANES));
  } else {
    return Format<T>::widen(read<typename Format<T>::Raw>(from));
  }
}

// The first `count` lanes, 1 to LANES of them. The others are 0, and their memory is not touched.
template <class T>
OK_FN F load(const T* from, int count) {
  using namespace detail;
  if constexpr (IS_WIDE<T>) {
    int low = in_low_half(count);
    return join<T>(read_first<T, HALF_LANES>(from, low), read_first<T, HALF_LANES>(from + low, count - low));
  } else {
    return Format<T>::widen(read_first<typename Format<T>::Raw>(from, count));
  }
}

// One element, in every lane.
template <class T>
OK_FN F load_one(const T* from) {
  using namespace detail;
  typename Format<T>::Raw raw;
  __builtin_memcpy(&raw, (const void*)from, sizeof raw);
  if constexpr (sizeof(T) >= 4) {
    return num(Real(raw));
  } else {
    return Format<T>::widen(raw + Vector<decltype(raw)>{});
  }
}

OK_FN F load_one(const Numbering* from) { return num(double(u64(from))); }

template <class T>
OK_FN void store(T* to, F x) {
  using namespace detail;
  if constexpr (IS_WIDE<T>) {
    write(to, half_of<T>(x, 0));
    write(to + HALF_LANES, half_of<T>(x, 1));
  } else {
    write(to, Format<T>::narrow(x));
  }
}

// The first `count` lanes, 1 to LANES of them.
template <class T>
OK_FN void store(T* to, F x, int count) {
  using namespace detail;
  if constexpr (IS_WIDE<T>) {
    int low = in_low_half(count);
    write_first(to, half_of<T>(x, 0), low);
    write_first(to + low, half_of<T>(x, 1), count - low);
  } else {
    write_first(to, Format<T>::narrow(x), count);
  }
}

// Lane 0.
template <class T>
OK_FN void store_one(T* to, F x) {
  if constexpr (sizeof(T) >= 4) {
    detail::write(to, T(x[0]));
  } else {
    detail::write(to, detail::Format<T>::narrow(x)[0]);
  }
}

// A store that passes the cache by, to a multiple of LANES * sizeof(T). Other threads may not see it before
// this thread has called stream_fence.
template <class T>
OK_FN void stream(T* to, F x) {
  using namespace detail;
  if constexpr (IS_WIDE<T>) {
    write_streaming(to, half_of<T>(x, 0));
    write_streaming(to + HALF_LANES, half_of<T>(x, 1));
  } else {
    write_streaming(to, Format<T>::narrow(x));
  }
}

// Two neighbouring vectors, stored or streamed.
template <class T>
OK_FN void store_pair(T* to, F first, F second, bool streaming) {
  streaming ? (stream(to, first), stream(to + LANES, second)) : (store(to, first), store(to + LANES, second));
}

#if (OK_AVX512 || OK_AVX2) && !OK_DOUBLE
OK_FN void store_pair(bf16* to, F first, F second, bool streaming) {
  const auto halves = detail::to_halves(bf16{}, first, second);
  streaming ? detail::write_streaming(to, halves) : detail::write(to, halves);
}
#endif

#if OK_AVX2 && !OK_DOUBLE
// Two steps fewer than widening what has been loaded.
OK_FN F load(const bf16* from) {
  using namespace detail;
  const auto halves = read<i64, 2>(from);
#ifdef __clang__
  const auto words = (Words)__builtin_shufflevector(halves, halves, 0, 1, 0, 1);
#else
  const auto words = (Words)__builtin_ia32_vbroadcastsi256(halves);
#endif
  return (F)shuffle_bytes(words, counting<Words>() * 0x02020000 + 0x0100ffff);
}
#endif

OK_FN void stream_fence() {
#if !OK_NEON
  __builtin_ia32_sfence();
#endif
}

}  // namespace ok
