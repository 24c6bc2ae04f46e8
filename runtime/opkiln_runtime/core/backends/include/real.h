// The scalar types of a kernel, on every target.
#pragma once

// The type that the arithmetic is done in: float or double.
#ifndef OK_REAL
#define OK_REAL float
#endif

// 1 when every result of the kernel is rounded to 16 bits, which allows cheaper steps.
#ifndef OK_COARSE
#define OK_COARSE 0
#endif

// OK_DOUBLE tells the preprocessor, which cannot compare types, what OK_REAL is.
#define OK_IS_DOUBLE_float 0
#define OK_IS_DOUBLE_double 1
#define OK_PASTE(a, b) a##b
#define OK_IS_DOUBLE(type) OK_PASTE(OK_IS_DOUBLE_, type)
#define OK_DOUBLE OK_IS_DOUBLE(OK_REAL)

namespace ok {

using Real = OK_REAL;

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

// The element type of an operand with no memory, whose addresses count from 0 and are its values.
struct Numbering {};

// Whether results of that type are stored from an Exact.
template <class T>
constexpr bool IS_WHOLE = false;
template <>
constexpr inline bool IS_WHOLE<i32> = true;
template <>
constexpr inline bool IS_WHOLE<i64> = true;

namespace detail {

#if OK_DOUBLE
using Word = u64;
constexpr int FRACTION_BITS = 52, EXPONENT_BIAS = 1023;
#else
using Word = u32;
constexpr int FRACTION_BITS = 23, EXPONENT_BIAS = 127;
#endif

constexpr int SIGN_POSITION = 8 * sizeof(Real) - 1;
constexpr Word SIGN_BIT = Word(1) << SIGN_POSITION;
constexpr double WHOLE = double(Word(1) << FRACTION_BITS);  // every Real from here on is an integer

// Cuts the bits of a double to 13 significant ones, the last of them set if anything was cut. That number
// passes through float unchanged wherever it matters, and then rounds to 16 bits as the double would.
template <class DoubleBits>
constexpr DoubleBits round_to_odd(DoubleBits bits) {
  constexpr u64 cut = (u64(1) << 40) - 1;
  return (bits | ((bits & cut) + cut)) & ~cut;
}

}  // namespace detail
}  // namespace ok
