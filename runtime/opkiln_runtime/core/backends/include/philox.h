// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), on every target. An element's draw is word `index % 4` of the
// block whose counter is (the two halves of index / 4, stream, 0). Its top 24 bits give a number in [0, 1).
//
// The target first defines `Longs`, which is one or more 64-bit lanes, and `widening_product` on them.
#pragma once

namespace ok {

struct Key {
  u32 low, high;
};

namespace detail {

// Each 32-bit word is the low half of a lane, whose high half is ignored.
struct Blocks {
  Longs words[4];
};

OK_FN Blocks philox(Key key, Longs block, u32 stream) {
  Longs a = block, b = block >> 32, c = stream + Longs{}, d = {};
  Longs low = key.low + Longs{}, high = key.high + Longs{};
#ifdef __CUDACC__
#pragma unroll
#else
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
    const Longs first = widening_product(a, 0xD2511F53), second = widening_product(c, 0xCD9E8D57);
    a = (second >> 32) ^ (b ^ low), b = second, c = (first >> 32) ^ (d ^ high), d = first;
  }
  return {{a, b, c, d}};
}

}  // namespace detail
}  // namespace ok
