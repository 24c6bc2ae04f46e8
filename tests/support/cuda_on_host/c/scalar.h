// What PTX means for one value, where a C operator does not say it.
#pragma once
#include "warp.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(x, low, high) MIN(MAX(x, low), high)

// Integers

INLINE u64 low_bits(u32 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

INLINE u64 reverse_bits(u64 x) {
    x = (x & 0x5555555555555555) << 1 | (x >> 1 & 0x5555555555555555);
    x = (x & 0x3333333333333333) << 2 | (x >> 2 & 0x3333333333333333);
    return __builtin_bswap64((x & 0x0f0f0f0f0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f0f0f0f0f));
}

INLINE s32 highest_bit(u64 x) { return x ? 63 - __builtin_clzll(x) : -1; }

// A field that runs off the top of a signed value is padded with its sign.
INLINE u64 extract_field(s128 x, u32 start, u32 length, int is_signed) {
    start &= 255, length &= 255;
    if (!length) return 0;
    u64 field = (u64)(x >> MIN(start, 64)) & low_bits(length);
    return is_signed && (x >> MIN(start + length - 1, 64) & 1) ? field | ~low_bits(length) : field;
}

INLINE u64 insert_field(u64 field, u64 into, u32 start, u32 length) {
    start &= 255, length &= 255;
    if (start >= 64) return into;
    u64 mask = low_bits(length) << start;
    return (into & ~mask) | (field << start & mask);
}

INLINE u32 permute_byte(u32 a, u32 b, u32 selector) {
    u32 byte = (selector & 4 ? b : a) >> (selector & 3) * 8 & 255;
    return selector & 8 ? (byte >> 7) * 255 : byte;
}

INLINE u32 permute(u32 a, u32 b, u32 c) {
    return permute_byte(a, b, c) | permute_byte(a, b, c >> 4) << 8 | permute_byte(a, b, c >> 8) << 16 |
           permute_byte(a, b, c >> 12) << 24;
}

INLINE u32 truth_table(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++)
        result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

// Floats

enum { NEAREST, TO_ZERO, DOWNWARD, UPWARD };
enum { F16 = 10, BF16 = 7 };  // a 16-bit format, by its fraction bits

INLINE f32 as_f32(u32 bits) { return (union { u32 bits; f32 value; }){bits}.value; }
INLINE f64 as_f64(u64 bits) { return (union { u64 bits; f64 value; }){bits}.value; }
INLINE u32 f32_bits(f32 value) { return (union { f32 value; u32 bits; }){value}.bits; }
INLINE u64 f64_bits(f64 value) { return (union { f64 value; u64 bits; }){value}.bits; }

// A GPU has one float32 NaN, and it has every fraction bit set: code that rounds it by adding to its
// bits overflows into the sign, which the host's NaN would hide.
INLINE u32 f32_result(f32 value) { return value != value ? 0x7fffffff : f32_bits(value); }

INLINE f32 flush(f32 value) {
    u32 bits = f32_bits(value);
    return as_f32(bits & 0x7f800000 ? bits : bits & 0x80000000);
}

INLINE u32 flush_half(u32 bits, int format) { return (bits & 0x7fff) >> format ? bits : bits & 0x8000; }

#define SATURATE(x) ({ LET x_ = (x); x_ > 0 ? MIN(x_, 1) : 0; })
#define RELU(x) ({ LET x_ = (x); x_ <= 0 ? 0 : x_; })
#define KEEP_FINITE(x, top) ({ LET x_ = (x); x_ > top ? top : x_ < -top ? -top : x_; })

// These skip a NaN, and put -0 below +0.
#define EXTREMES(type)                                                                             \
    INLINE type min_##type(type a, type b) {                                                       \
        type tie = as_##type(type##_bits(a) | type##_bits(b)), other = (a < b) | (b != b) ? a : b; \
        return a == b ? tie : other;                                                               \
    }                                                                                              \
    INLINE type max_##type(type a, type b) { return -min_##type(-a, -b); }
EXTREMES(f32)
EXTREMES(f64)

INLINE f32 widen_bf16(u32 bits) { return as_f32(bits << 16); }

INLINE f32 widen_f16(u32 bits) {
    u32 size = bits & 0x7fff;
    u32 normal = (size << 13) + (size >= 0x7c00 ? 224 << 23 : 112 << 23);
    u32 subnormal = f32_bits((s32)size * 0x1p-24f);
    return as_f32((bits & 0x8000) << 16 | (size < 0x400 ? subnormal : normal));
}

INLINE u32 nearest_bf16(f32 value) {
    u32 bits = f32_bits(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE u32 nearest_f16(f32 value) {
    u32 bits = f32_bits(value), size = bits & 0x7fffffff;
    u32 normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // Floats in [0.5, 1) are 2^-24 apart, as float16's subnormals are, so the addition does the rounding.
    u32 subnormal = f32_bits(as_f32(size) + 0.5f) - f32_bits(0.5f);
    u32 rounded = size < 113 << 23 ? subnormal : MIN(normal, 0x7c00);
    return size > 0x7f800000 ? 0x7fff : (bits >> 16 & 0x8000) | rounded;
}

// `whole` is a whole number, an infinity or NaN. `high` may round up as a float64, hence the strict test.
#define TO_INTEGER(type, whole, low, high, on_nan)                            \
    ({                                                                        \
        f64 x_ = (whole);                                                     \
        type edge_ = x_ != x_ ? (type)(on_nan) : x_ > 0 ? (type)(high) : low; \
        x_ > (f64)(low) && x_ < (f64)(high) ? (type)x_ : edge_;               \
    })

// rounding.c
void gpu_set_rounding(int mode);
u32 gpu_narrow(f64 value, int format, int mode);
f64 gpu_sticky_sum(f64 a, f64 b);
f64 gpu_sticky_integer(s128 value);
f64 gpu_integer_to_f64(s128 value);
