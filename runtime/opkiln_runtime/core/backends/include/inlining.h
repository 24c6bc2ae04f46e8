// What a kernel inlines, on every target.
//
// An ordinary kernel inlines everything, with a copy of a pass's body for each vector or element in flight. A
// compiler's time and memory grow faster than the function that this makes. So a long kernel has one copy of
// each body, and calls it. Its steps and their order are the same.
#pragma once

// Roughly, the additions that the kernel takes for each element. A built-in op takes under 100.
#ifndef OK_COST
#define OK_COST 0
#endif

// OK_COSTLY marks the functions of maths.h that take a dozen steps or more.
#if defined(__CUDACC__) && OK_COST > 1000
#define OK_CALL static __device__ __noinline__
#define OK_COSTLY OK_FN  // NVRTC takes as long over a call
#elif defined(__CUDACC__)
#define OK_CALL OK_FN
#define OK_COSTLY OK_FN
#elif OK_COST > 1000
#define OK_CALL static __attribute__((noinline, flatten))
#define OK_COSTLY static __attribute__((noinline, const, unused))
#else
#define OK_CALL OK_FN __attribute__((flatten))
#define OK_COSTLY OK_FN
#endif

namespace ok {

// Runs a pass's body, or one of the parts into which the generator has cut a long one.
template <class Body, class... Arguments>
OK_CALL auto call(const Body& body, Arguments&... arguments) {
  return body(arguments...);
}

}  // namespace ok
