// Kernels that test the stand-in itself. Those with a `fault` parameter are right when it is 0.
#define KERNEL extern "C" __global__ void

constexpr unsigned FULL_WARP = 0xffffffff;

__device__ unsigned global_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL twice(const float* x, float* y, int n, int fault) {
    if (global_index() < n + fault) y[global_index()] = 2 * x[global_index()];
}

KERNEL vector_exp2(const float4* x, float4* y, int packs) {
#pragma unroll 1
    for (int i = global_index(); i < packs; i += gridDim.x * blockDim.x) {
        float4 v = x[i];
        asm("ex2.approx.ftz.f32 %0, %0; ex2.approx.ftz.f32 %1, %1;" : "+f"(v.x), "+f"(v.y));
        asm("ex2.approx.ftz.f32 %0, %0; ex2.approx.ftz.f32 %1, %1;" : "+f"(v.z), "+f"(v.w));
        y[i] = v;
    }
}

enum {
    DROPPED_BARRIER = 1, UNWRITTEN_SLOT, SKIPPED_SHUFFLE, SKIPPED_BARRIER, TWO_BARRIERS, SLOT_OVERRUN, REUSED_SLOT
};

// Four warps to a row of 128.
KERNEL __launch_bounds__(128) row_sums(const float* x, float* y, int fault) {
    __shared__ float slots[5];
    float total = x[global_index()];
    for (int distance = 16; distance; distance >>= 1)
        if (fault != SKIPPED_SHUFFLE || threadIdx.x != 39) total += __shfl_xor_sync(FULL_WARP, total, distance);
    if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32 + 2 * (fault == SLOT_OVERRUN)] = total;
    if (fault == SKIPPED_BARRIER && threadIdx.x == 70) return;
    if (fault == TWO_BARRIERS && threadIdx.x >= 64) asm volatile("bar.sync 1;" ::: "memory");
    else if (fault != DROPPED_BARRIER) __syncthreads();
    total = 0;
    for (int i = 0; i < 4 + (fault == UNWRITTEN_SLOT); i++) total += slots[i];
    if (fault == REUSED_SLOT && threadIdx.x == 127) slots[0] = 0;
    y[global_index()] = total;
}

KERNEL rotate_in_warp(int* y, int fault) {
    __shared__ int values[32];
    values[threadIdx.x] = threadIdx.x;
    if (!fault) __syncwarp();
    int next = values[(threadIdx.x + 1) % 32];
    __syncwarp();
    values[threadIdx.x] = next;
    __syncwarp();
    y[threadIdx.x] = values[(threadIdx.x + 1) % 32];
}

KERNEL scatter(const int* places, int* y) { y[places[global_index()]] = global_index(); }

KERNEL reads_the_timer(unsigned long long* y) { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*y)); }

KERNEL unknown_opcode(int* y) { asm volatile("dp4a.s32.s32 %0, %0, %0, %0;" : "+r"(*y)); }

KERNEL unknown_modifier(unsigned* y) { asm volatile("prmt.b32.rc8 %0, %0, %0, %0;" : "+r"(*y)); }

// All warps but the first two leave before the barrier.
KERNEL reverse_in_shared(const int* x, int* y, int n) {
    extern __shared__ int staged[];
    if (threadIdx.x >= 64) return;
    for (int i = threadIdx.x; i < n; i += 64) staged[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += 64) y[i] = staged[n - 1 - i];
}

KERNEL collectives(const int* x, int* y) {
    int lane = threadIdx.x, v = x[lane];
    y += lane;
    y[0 * 32] = __shfl_sync(FULL_WARP, v, 3, 8);
    y[1 * 32] = __shfl_up_sync(FULL_WARP, v, 2, 16);
    y[2 * 32] = __shfl_down_sync(FULL_WARP, v, 3, 4);
    if (lane < 16) y[3 * 32] = __shfl_xor_sync(0xffff, v, 5);
    else y[3 * 32] = __shfl_sync(0xffff0000, v, 31);
    y[4 * 32] = __ballot_sync(0xffu << (lane & 24), v & 1);
    y[5 * 32] = __any_sync(FULL_WARP, v == 2) + 2 * __all_sync(FULL_WARP, v > 0);
    y[6 * 32] = __match_any_sync(FULL_WARP, v);
    y[7 * 32] = __reduce_add_sync(FULL_WARP, v);
    y[8 * 32] = __syncthreads_count(v > 2);
}

KERNEL histogram(const int* x, int* counts, float* total) {
    __shared__ int bins[8];
    if (threadIdx.x < 8) bins[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(&bins[x[global_index()]], 1);
    atomicAdd(total, x[global_index()]);
    __syncthreads();
    if (threadIdx.x < 8) atomicAdd(&counts[threadIdx.x], bins[threadIdx.x]);
}

KERNEL coordinates(int* y) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int place = block * blockDim.x * blockDim.y * blockDim.z + thread;
    y[place] = place;
}

struct Table {
    long long* y;
    long long entries[127];
};

KERNEL look_up(Table table, const int* places) { table.y[threadIdx.x] = table.entries[places[threadIdx.x]]; }

KERNEL look_up_in_place(const __grid_constant__ Table table, const int* places) {
    table.y[threadIdx.x] = table.entries[places[threadIdx.x]];
}

__constant__ int primes[4] = {2, 3, 5, 7};

__device__ __noinline__ int weighted(const int* values, int i) { return values[i] * primes[i % 4]; }

// One function reads local, shared and global memory through the same generic pointer.
KERNEL every_space(const int* x, int* y) {
    __shared__ int in_shared[32];
    int in_local[32];
    for (int i = 0; i < 32; i++) in_local[i] = x[i] + 1;
    in_shared[threadIdx.x] = x[threadIdx.x] + 2;
    __syncthreads();
    int i = 31 - threadIdx.x;
    y[threadIdx.x] = weighted(x, i) + weighted(in_local, i) + weighted(in_shared, i);
}

KERNEL jump_table(int* y) {
    asm volatile(
        "{ .reg .u32 choice; rem.u32 choice, %1, 3;\n"
        "  cases: .branchtargets first, second, third;\n"
        "  brx.idx choice, cases;\n"
        "  first: mov.u32 %0, 10; bra done;\n"
        "  second: mov.u32 %0, 20; bra done;\n"
        "  third: { .reg .pred p; setp.lt.u32 p, %1, 16; mov.u32 %0, 30; @!p add.u32 %0, %0, 1; }\n"
        "  done: }"
        : "=r"(y[threadIdx.x])
        : "r"(threadIdx.x));
}

KERNEL sine_f32(const float* x, float* y) { y[global_index()] = sinf(x[global_index()]); }

KERNEL sine_tanh_f64(const double* x, double* y) {
    y[global_index()] = sin(x[global_index()]) + tanh(x[global_index()]);
}
