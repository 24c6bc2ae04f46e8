// Approximate instructions, each as wrong as the PTX ISA allows. A hash of the input picks the direction.
// Zeros, infinities and NaN stay exact, as do the anchor points such as ex2(0), lg2(1) and rcp(2^k).
// The ones that nearly every kernel uses are here, without branches, so that they vectorise.
#pragma once
#include "scalar.h"

INLINE s32 direction(u32 key) {
    key = (key ^ key >> 16) * 0x7feb352d;
    key = (key ^ key >> 15) * 0x846ca68b;
    return (s32)(key >> 31) * 2 - 1;
}

INLINE s32 is_power_of_two(f32 x) { return !(f32_bits(x) & 0x7fffff); }

INLINE f32 off_by_ulps(f32 rounded, s32 ulps, u32 key) {
    s32 size = f32_bits(rounded) & 0x7fffffff, moved = size + ulps * direction(key);
    u32 keep = -(u32)((size == 0) | (size >= 0x7f800000));
    return as_f32((f32_bits(rounded) & (keep | 0x80000000)) | (CLAMP(moved, 0, 0x7f7fffff) & ~keep));
}

// Within 1e-15 of 2^x, over all of float32's range.
INLINE f64 exact_ex2(f32 x) {
    f32 bounded = as_f32((f32_bits(x) & 0x80000000) | MIN(f32_bits(x) & 0x7fffffff, f32_bits(200)));
    f64 shifted = bounded + 0x1.8p52, t = (bounded - (shifted - 0x1.8p52)) * 0x1.62e42fefa39efp-1, series = 1;
    _Pragma("GCC unroll 12") for (int k = 12; k > 0; k--) series = 1 + series * (t * (1.0 / k));
    return series * as_f64((f64_bits(shifted) + 1023) << 52) + (x != x ? x : 0);
}

// NVIDIA's own float64 tanh gets its powers of two from here, so every whole exponent has to be exact.
INLINE f32 approx_ex2(f32 x) { return off_by_ulps(exact_ex2(x), 2 * (x != __builtin_rintf(x)), f32_bits(x)); }

INLINE f32 approx_rcp(f32 x) { return off_by_ulps(1 / x, !is_power_of_two(x), f32_bits(x)); }

INLINE f32 approx_div_full(f32 a, f32 b) {
    return off_by_ulps(a / b, 2 * !is_power_of_two(b), f32_bits(a) * 31 + f32_bits(b));
}

// The reciprocal of a huge divisor is flushed to zero before it multiplies.
INLINE f32 approx_div(f32 a, f32 b) {
    return approx_div_full(a, __builtin_fabsf(b) > 0x1p126f ? b * __builtin_inff() : b);
}

// approximate.c
f32 gpu_lg2(f32 x), gpu_rsqrt(f32 x), gpu_sqrt(f32 x), gpu_tanh(f32 x), gpu_sin(f32 x), gpu_cos(f32 x);
f64 gpu_coarse_rcp(f64 x), gpu_coarse_rsqrt(f64 x);
f64 gpu_half_ex2(f64 x, int format), gpu_half_tanh(f64 x, int format);
