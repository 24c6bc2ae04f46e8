// The approximate instructions that need the host's maths library.
#include "approximate.h"

#include <float.h>
#include <math.h>

// The float furthest from `exact` on one side that is still within `bound`.
static f32 off_by(f64 exact, f64 bound, u32 key) {
    if (exact == 0 || !isfinite(exact)) return exact;
    f32 result = exact + bound * direction(key);
    if (fabs(result - exact) > bound)
        result = as_f32(f32_bits(result) + ((result > exact) == (result > 0) ? -1 : 1));
    return fabs(result - exact) <= bound ? result : (f32)exact;
}

static f32 within_one(f32 x) { return x > 1 ? 1 : x < -1 ? -1 : x; }

f32 gpu_lg2(f32 x) {
    f64 exact = log2(x);
    return off_by(exact, 0x1p-22 * (x > 0.5f && x < 2 ? 1 : fabs(exact)), f32_bits(x));
}

f32 gpu_sqrt(f32 x) {
    f64 exact = sqrt(x);
    return x == 1 ? 1 : off_by(exact, 0x1p-23 * exact, f32_bits(x));
}

f32 gpu_rsqrt(f32 x) {
    f64 exact = 1 / sqrt(x);
    return x == 1 ? 1 : off_by(exact, exp2(-22.9) * exact, f32_bits(x));
}

f32 gpu_tanh(f32 x) {
    f64 exact = tanh(x);
    if (isinf(x) || fabsf(x) < FLT_MIN) return exact;
    return within_one(off_by(exact, 0x1p-11 * fabs(exact), f32_bits(x)));
}

// Past 100 pi nothing is promised, so the error is made to grow with the angle.
static f32 wave(f64 exact, f32 x) {
    f64 turns = fabs(x) / (2 * M_PI), bound = turns <= 1 ? exp2(-20.5) : exp2(-14.7) * MAX(turns / 50, 1);
    return x == 0 ? exact : within_one(off_by(exact, bound, f32_bits(x)));
}

f32 gpu_sin(f32 x) { return wave(sin(x), x); }
f32 gpu_cos(f32 x) { return wave(cos(x), x); }

// The float64 seeds read and write only the upper word.
static f64 upper_word(f64 x) {
    if (isnan(x)) return as_f64(0x7fffffff00000000);
    return fabs(x) < DBL_MIN ? copysign(0, x) : as_f64(f64_bits(x) >> 32 << 32);
}

f64 gpu_coarse_rcp(f64 x) { return upper_word(1 / upper_word(x)); }
f64 gpu_coarse_rsqrt(f64 x) { return upper_word(1 / sqrt(upper_word(x))); }

static f64 half_off_by(f64 exact, f64 bound, f64 x, int format) {
    if (x == 0 || !isfinite(x)) return exact;
    int side = direction(f32_bits(x));
    u32 bits = gpu_narrow(exact + side * bound, format, side > 0 ? DOWNWARD : UPWARD);
    f64 result = format == F16 ? widen_f16(bits) : widen_bf16(bits);
    return fabs(result - exact) <= bound ? result : exact;
}

f64 gpu_half_ex2(f64 x, int format) {
    f64 exact = exp2(x);
    return half_off_by(exact, exact * (format == F16 ? exp2(-9.9) : 0x1p-7), x, format);
}

f64 gpu_half_tanh(f64 x, int format) {
    f64 result = half_off_by(tanh(x), format == F16 ? exp2(-10.987) : 0x1p-8, x, format);
    return fabs(result) > 1 ? copysign(1, x) : result;
}
