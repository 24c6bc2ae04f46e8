// Converts between a register of floats and as many float16 or bfloat16 numbers.
// Narrowing rounds to nearest even and keeps NaN; neither direction flushes subnormals.
#pragma once

#include "cpu/memory.h"

namespace ok::detail {

using Floats = Vector<float, OK_VECTOR_BYTES / 4>;
using Words = Vector<u32, OK_VECTOR_BYTES / 4>;
using SignedWords = Vector<i32, OK_VECTOR_BYTES / 4>;
using Halves = Vector<u16, OK_VECTOR_BYTES / 4>;

// Each half becomes the upper half of a word. g++ would convert in two pieces and join them.
OK_FN Words to_upper_halves(Halves halves) {
  Words words;
#if OK_NEON
  asm("shll %0.4s, %1.4h, #16" : "=w"(words) : "w"(halves));
#elif OK_SSE2
  words = Words{};
  asm("punpcklwd %1, %0" : "+x"(words) : "x"(resize<u64>(halves)));
#elif defined(__clang__)
  words = __builtin_convertvector(halves, Words) << 16;
#else
  asm("vpmovzxwd %1, %0" : "=v"(words) : "vm"(halves));
  words <<= 16;
#endif
  return words;
}

OK_FN Halves upper_halves(Words words) {
#if OK_AVX512
  using Indices = Vector<u16, 32>;
  Halves halves;
  asm("vpermw %1, %2, %g0" : "=v"(halves) : "v"(words), "v"(counting<Indices>() * 2 + 1));
#elif OK_AVX2
  Halves halves;
  words >>= 16;
  asm("vextracti128 $1, %1, %0\n\tvpackusdw %0, %x1, %0" : "=&x"(halves) : "x"(words));
#elif OK_NEON
  Halves halves;
  asm("shrn %0.4h, %1.4s, #16" : "=w"(halves) : "w"(words));
#else
  SignedWords packed = (SignedWords)words >> 16;
  asm("packssdw %0, %0" : "+x"(packed));
  Halves halves = resize<Halves>(packed);
#endif
  return halves;
}

OK_FN Floats from_halves(bf16, Halves halves) { return (Floats)to_upper_halves(halves); }

// The processors' own instructions for this flush subnormals.
OK_FN Halves to_halves(bf16, Floats x) {
  Words bits = (Words)x;
#if OK_AVX512
  Words rounded = x == x ? bits + 0x7fff : Words{} + 0x7fc00000;
  u16 odd;
  asm("vptestmd %2, %1, %0" : "=k"(odd) : "v"(bits), "v"(Words{} + 0x10000));
  asm("vpaddd %2, %0, %0%{%1%}" : "+v"(rounded) : "Yk"(odd), "v"(Words{} + 1));
  return upper_halves(rounded);
#else
  return upper_halves((bits + 0x7fff + (bits >> 16 & 1)) | (Words)(x != x));
#endif
}

#if OK_AVX2
// Within each half of the register.
OK_FN Words shuffle_bytes(Words words, Words order) {
  asm("vpshufb %2, %1, %0" : "=x"(words) : "x"(words), "x"(order));
  return words;
}

// The same for two registers, in half the steps: their upper halves fill one register, and their lower another.
OK_FN Vector<u16, 16> to_halves(bf16, Floats first, Floats second) {
  const Words order = {0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a, 0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a};
  const Words a = shuffle_bytes((Words)first | (Words)(first != first), order);
  const Words b = shuffle_bytes((Words)second | (Words)(second != second), order);
  Vector<u16, 16> lower, upper, carry, rounded;
  asm("vpunpcklqdq %2, %1, %0" : "=x"(lower) : "x"(a), "x"(b));
  asm("vpunpckhqdq %2, %1, %0" : "=x"(upper) : "x"(a), "x"(b));
  // The mean has one more bit than its terms: the carry out of lower + 0x7fff + (upper & 1).
  asm("vpavgw %2, %1, %0" : "=x"(carry) : "x"(lower), "x"((upper & 1) | 0x7ffe));
  asm("vpaddusw %2, %1, %0\n\tvpermq $0xd8, %0, %0" : "=x"(rounded) : "x"(upper), "x"(carry >> 15));
  return rounded;
}
#endif

OK_FN Floats from_halves(f16, Halves halves) {
  Floats x;
#if OK_NEON
  asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(halves));
#elif OK_SSE2
  Words bits = to_upper_halves(halves), size = (bits & 0x7fffffff) >> 3;
  Words normal = size + (112 << 23);
  Words subnormal = (Words)((Floats)(size + (113 << 23)) - 0x1p-14f);
  Words finite = (SignedWords)size < 1 << 23 ? subnormal : normal;
  x = (Floats)(finite | ((Words)((SignedWords)size >= 31 << 23) & 0x7f800000) | (bits & 0x80000000));
#elif defined(__clang__)  // given the choice, clang copies a register operand to memory
  asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(halves));
#else
  asm("vcvtph2ps %1, %0" : "=v"(x) : "vm"(halves));
#endif
  return x;
}

OK_FN Halves to_halves(f16, Floats x) {
  Halves halves;
#if OK_NEON
  asm("fcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(x));
#elif OK_SSE2
  Words size = (Words)x & 0x7fffffff;
  Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  Words subnormal = (Words)((Floats)size + 0.5f) & 0x7ff;  // floats near 0.5 have float16's least step
  Words finite = (Floats)size < 0x1p-14f ? subnormal : normal;
  Words all = (Floats)size < 65536.0f ? finite : 0x7c00 | ((Words)(x != x) & 0x200);
  halves = upper_halves(all << 16 | ((Words)x & 0x80000000));
#else
  asm("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x));
#endif
  return halves;
}

}  // namespace ok::detail
