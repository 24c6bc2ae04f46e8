// Converts between a register of floats and as many float16 or bfloat16 numbers.
// Narrowing rounds to nearest even and keeps NaN; neither direction flushes subnormals.
#pragma once

#include "cpu/memory.h"
#include "terms.h"

namespace ok::detail {

using Floats = Vector<float, OK_VECTOR_BYTES / 4>;
using Words = Vector<u32, OK_VECTOR_BYTES / 4>;
using SignedWords = Vector<i32, OK_VECTOR_BYTES / 4>;
using Halves = Vector<u16, OK_VECTOR_BYTES / 4>;
using SignedHalves = Vector<i16, OK_VECTOR_BYTES / 4>;
using Shorts = Vector<i16, OK_VECTOR_BYTES / 2>;  // a whole register

// Each half becomes the upper half of a word. g++ would convert in two pieces and join them.
OK_FN Words to_upper_halves(Halves halves) {
#if OK_NEON
  Words words;
  asm("shll %0.4s, %1.4h, #16" : "=w"(words) : "w"(halves));
  return words;
#elif defined(__clang__)
  return __builtin_convertvector(halves, Words) << 16;
#elif defined(__AVX512BF16__)  // on these processors one permutation is quicker than widening and shifting
  const Shorts padded = (Shorts)__builtin_ia32_si512_256si((Register<32>)halves);
  return (Words)__builtin_ia32_permvarhi512_mask(padded, counting<Shorts>() / 2, Shorts{}, 0xaaaaaaaa);
#elif OK_AVX512
  return (Words)__builtin_ia32_pmovzxwd512_mask((SignedHalves)halves, SignedWords{}, -1) << 16;
#elif OK_AVX2
  return (Words)__builtin_ia32_pmovzxwd256((SignedHalves)halves) << 16;
#else
  return (Words)__builtin_ia32_punpcklwd128(Shorts{}, (Shorts)Vector<u64, 2>{resize<u64>(halves)});
#endif
}

OK_FN Halves upper_halves(Words words) {
#if OK_AVX512 && defined(__clang__)
  return resize<Halves>(__builtin_ia32_permvarhi512((Shorts)words, counting<Shorts>() * 2 + 1));
#elif OK_AVX512
  return resize<Halves>(__builtin_shuffle((Shorts)words, counting<Shorts>() * 2 + 1));
#elif OK_AVX2
  const SignedWords lowered = (SignedWords)(words >> 16);
  const auto low = resize<Register<16>>(lowered);
  return (Halves)__builtin_ia32_packusdw128(low, __builtin_ia32_vextractf128_si256(lowered, 1));
#elif OK_NEON
  Halves halves;
  asm("shrn %0.4h, %1.4s, #16" : "=w"(halves) : "w"(words));
  return halves;
#else
  const SignedWords lowered = (SignedWords)words >> 16;
  return resize<Halves>(__builtin_ia32_packssdw128(lowered, lowered));
#endif
}

OK_FN Floats from_halves(bf16, Halves halves) { return (Floats)to_upper_halves(halves); }

// Each word's upper half is the bfloat16 nearest to that float.
OK_FN Words rounded_to_upper_halves(Floats x) {
  const Words bits = (Words)x;
#if OK_AVX512
  const Words rounded = x == x ? bits + 0x7fff : Words{} + 0x7fc00000;
#ifdef __clang__
  return (bits & 0x10000) != 0 ? rounded + 1 : rounded;
#else
  const u16 odd = __builtin_ia32_ptestmd512((SignedWords)bits, SignedWords{} + 0x10000, -1);
  const SignedWords even = (SignedWords)rounded;
  return (Words)__builtin_ia32_paddd512_mask(even, SignedWords{} + 1, even, odd);
#endif
#else
  return (bits + 0x7fff + (bits >> 16 & 1)) | (Words)(x != x);
#endif
}

#ifdef __AVX512BF16__
// The processor's own conversion rounds as ours does, except that it flushes subnormals. It is written in
// assembly because its builtins have other names and types in each version of the compilers.
OK_FN u16 subnormal_lanes(Floats x) { return __builtin_ia32_fpclassps512_mask(x, 0x20, -1); }
#endif

OK_FN Halves to_halves(bf16, Floats x) {
#ifdef __AVX512BF16__
  if (__builtin_expect(!subnormal_lanes(x), true)) {
    Halves halves;
    asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
    return halves;
  }
#endif
  return upper_halves(rounded_to_upper_halves(x));
}

#if OK_AVX512
// The same for two registers, in fewer steps.
template <int... lanes>
OK_FN Shorts to_halves(bf16, Floats first, Floats second, Places<lanes...>) {
#ifdef __AVX512BF16__
  if (__builtin_expect(__builtin_ia32_kortestzhi(subnormal_lanes(first), subnormal_lanes(second)), true)) {
    Shorts halves;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first), "v"(second));
    return halves;
  }
#endif
  return OK_SHUFFLE(Shorts, (Shorts)rounded_to_upper_halves(first), (Shorts)rounded_to_upper_halves(second), 2 * lanes + 1 ...);
}

OK_FN Shorts to_halves(bf16, Floats first, Floats second) { return to_halves(bf16{}, first, second, Counted<32>::Type{}); }
#endif

#if OK_AVX2
// Within each half of the register.
OK_FN Words shuffle_bytes(Words words, Words order) {
  using Bytes = Vector<char, 32>;
  return (Words)__builtin_ia32_pshufb256((Bytes)words, (Bytes)order);
}

// The same for two registers, in half the steps: their upper halves fill one register, and their lower another.
OK_FN Vector<u16, 16> to_halves(bf16, Floats first, Floats second) {
  const Words order = {0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a, 0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a};
  using Quarters = Vector<i64, 4>;
  using Both = Vector<u16, 16>;
  const auto a = (Quarters)shuffle_bytes((Words)first | (Words)(first != first), order);
  const auto b = (Quarters)shuffle_bytes((Words)second | (Words)(second != second), order);
  const auto lower = (Both)OK_SHUFFLE(Quarters, a, b, 0, 4, 2, 6), upper = (Both)OK_SHUFFLE(Quarters, a, b, 1, 5, 3, 7);
  // The mean has one more bit than its terms: the carry out of lower + 0x7fff + (upper & 1).
  const Both carry = (Both)__builtin_ia32_pavgw256((Shorts)lower, (Shorts)((upper & 1) | 0x7ffe)) >> 15;
#if __has_builtin(__builtin_elementwise_add_sat)
  const auto rounded = (Quarters)__builtin_elementwise_add_sat(upper, carry);
#else
  const auto rounded = (Quarters)__builtin_ia32_paddusw256((Shorts)upper, (Shorts)carry);
#endif
  return (Both)OK_SHUFFLE(Quarters, rounded, rounded, 0, 2, 1, 3);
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
#elif defined(__clang__)
  x = __builtin_convertvector((Vector<__fp16, OK_VECTOR_BYTES / 4>)halves, Floats);
#elif OK_AVX512
  x = __builtin_ia32_vcvtph2ps512_mask((SignedHalves)halves, Floats{}, -1, 4);
#else
  x = __builtin_ia32_vcvtph2ps256((SignedHalves)halves);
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
#elif OK_AVX512
  halves = (Halves)__builtin_ia32_vcvtps2ph512_mask(x, 0, SignedHalves{}, -1);
#else
  halves = (Halves)__builtin_ia32_vcvtps2ph256(x, 0);
#endif
  return halves;
}

}  // namespace ok::detail
