// The draws of philox.h, an element at a time.
#pragma once

#include "cuda/exact.h"

namespace ok::detail {

using Longs = u64;

// Written in C++, it becomes two instructions.
OK_FN Longs widening_product(Longs word, u32 factor) {
  u64 product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(u32(word)), "r"(factor));
  return product;
}

}  // namespace ok::detail

#include "philox.h"

namespace ok {

// Where an element's random bits are.
struct Counter {
  u64 block;
  u32 word;
};

namespace detail {

OK_FN Counter counter_of(u64 index) { return {index / 4, u32(index % 4)}; }

// For a lane of a pack whose indices count up from a multiple of 4. The compiler sees that four lanes share a block.
OK_FN Counter dense_counter(u64 first, int lane) { return {first / 4 + lane / 4, u32(lane % 4)}; }

}  // namespace detail

// For a cheaper generator than Philox: the low 32 bits of the index, and a number in [0, 1) from random bits.
OK_FN u32 low_words(Counter at) { return u32(at.block) * 4 + at.word; }
OK_FN F fraction(u32 bits) { return F(bits >> 8) * num(0x1p-24); }

OK_FN F draw(Key key, Counter at, int stream) {
  const detail::Blocks block = detail::philox(key, at.block, stream);
  const u32 even = at.word & 2 ? u32(block.words[2]) : u32(block.words[0]);
  const u32 odd = at.word & 2 ? u32(block.words[3]) : u32(block.words[1]);
  return fraction(at.word & 1 ? odd : even);
}

OK_FN F draw(Key key, Exact index, int stream) { return draw(key, detail::counter_of(u64(index.value)), stream); }

}  // namespace ok
