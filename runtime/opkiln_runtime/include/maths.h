// The functions that formulas are built from, written once for every target, in float and in double.
// Include cpu/lanes.h or cuda/lanes.h first: they supply F, and the steps that are one instruction there
// (abs, copysign, minimum, maximum, fma, div, sqrt, rsqrt, floor, round).
//
// Errors are stated in ULP, as "float / double": float over every input, double over a dense sample.
// They are those of targets with fma; baseline x86-64 adds a few tenths.
#pragma once

#include "maths/basics.h"
#include "maths/exponential.h"
#include "maths/gaussian.h"
#include "maths/logarithm.h"
#include "maths/power.h"
#include "maths/trigonometry.h"
