// Adds `sign` times a 64-bit hash of some bytes to `*sum`. They start at a multiple of 16.
// The atomics are on integers, so their order does not matter.

using u64 = unsigned long long;

struct alignas(16) Pack {
  u64 low, high;
};

// SplitMix64's finaliser, of a word and its place.
static __device__ u64 mix(u64 word, u64 place) {
  u64 bits = word ^ (place + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

extern "C" __global__ void opkiln_fingerprint(const unsigned char* data, u64* sum, u64 bytes, u64 sign) {
  const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x, threads = u64(gridDim.x) * blockDim.x;
  const u64 packs = bytes / sizeof(Pack), rest = packs * sizeof(Pack) + thread;
  u64 total = rest < bytes ? mix(data[rest], rest) : 0;
#pragma unroll 4
  for (u64 place = thread; place < packs; place += threads) {
    const Pack pack = ((const Pack*)data)[place];
    total += mix(pack.low, 2 * place) + mix(pack.high, 2 * place + 1);
  }
  for (int lanes = 16; lanes; lanes /= 2) total += __shfl_xor_sync(~0u, total, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(sum, sign * total);
}
