// Directed rounding, and rounding to 16 bits in one step.
#include <fenv.h>
#include <math.h>

#include "scalar.h"

void gpu_set_rounding(int mode) {
    static const int host_modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    fesetround(host_modes[mode]);
}

u32 gpu_narrow(f64 value, int format, int mode) {
    if (isnan(value)) return 0x7fff;
    u32 sign = f64_bits(value) >> 48 & 0x8000, infinity = 0x7fff >> format << format;
    if (isinf(value)) return sign | infinity;

    int lowest = format == F16 ? -14 : -126;
    int exponent = MAX((int)(f64_bits(value) >> 52 & 0x7ff) - 1023, lowest);
    f64 units = fabs(value) * as_f64((u64)(1023 + format - exponent) << 52);
    int outward = mode == (sign ? DOWNWARD : UPWARD);
    f64 whole = mode == NEAREST ? rint(units) : outward ? ceil(units) : floor(units);
    // The leading bit of `whole` lands in the exponent field, and so does a carry out of the fraction.
    u32 size = ((exponent - lowest) << format) + (u32)whole;
    return sign | MIN(size, mode == NEAREST || outward ? infinity : infinity - 1);
}

// An inexact result gets an odd last bit, so that rounding it again to a narrower type sees no false tie.
static f64 make_sticky(f64 rounded, f64 error) {
    if (error == 0 || !isfinite(rounded) || f64_bits(rounded) & 1) return rounded;
    return nextafter(rounded, copysign(INFINITY, error));
}

f64 gpu_sticky_sum(f64 a, f64 b) {
    f64 sum = a + b, from_b = sum - a;
    return make_sticky(sum, (a - (sum - from_b)) + (b - from_b));
}

f64 gpu_sticky_integer(s128 value) {
    f64 rounded = (f64)value;
    return make_sticky(rounded, (f64)(value - (s128)rounded));
}

// Both halves are exact, so the sum rounds once, in the current mode.
f64 gpu_integer_to_f64(s128 value) { return (f64)(s64)(value >> 32) * 0x1p32 + (f64)(s64)(u32)value; }
