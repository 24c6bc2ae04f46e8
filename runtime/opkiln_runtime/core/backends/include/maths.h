// The functions that formulas are built from, written once for every target, in float and in double.
// Include cpu/lanes.h or cuda/lanes.h first: they supply F, and the steps that are one instruction there
// (abs, copysign, minimum, maximum, fma, div, sqrt, rsqrt, floor, round).
//
// Errors are the largest measured, in ULP, as "float / double": float over every input, double over a
// million; "a sample" is two million floats and ten thousand doubles. They are those of targets with fma;
// baseline x86-64 adds a few tenths, and up to 2 in gamma.h. Under OK_COARSE, CUDA's float exponentials are
// the hardware's, off by 2 ULP plus about the size of the exponent.
#pragma once

#include "inlining.h"
#include "maths/arctangent.h"
#include "maths/basics.h"
#include "maths/exponential.h"
#include "maths/gamma.h"
#include "maths/gaussian.h"
#include "maths/logarithm.h"
#include "maths/power.h"
#include "maths/remainder.h"
#include "maths/trigonometry.h"
