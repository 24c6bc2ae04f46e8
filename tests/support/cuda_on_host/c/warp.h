// The state of a launch, shared by the core library and the steps that are generated from PTX.
//
// A kernel is an array of steps. A step runs one instruction for all active lanes of a warp and returns
// the step to run next. No system header is included: parsing them would be most of a build.
#pragma once

typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef __INT8_TYPE__ s8;
typedef __INT16_TYPE__ s16;
typedef __INT32_TYPE__ s32;
typedef __INT64_TYPE__ s64;
typedef unsigned __int128 u128;
typedef __int128 s128;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline))
#define EACH_LANE(lane, lanes) \
    for (u32 rest_ = (lanes), lane; rest_ && (lane = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)

typedef struct Warp Warp;
typedef struct Step Step;

// Mirrored by STEP in kernel.py.
struct Step {
    const Step *(*run)(Warp *, const Step *);
    s64 immediate;  // an address's offset, or the distance to a branch's target
    u32 slot[8];    // where each operand's 32 lanes start in the warp's registers
};

// Sends the scheduler to look for other lanes. It compares above every real step.
#define STOP ((const Step *)-1)

struct __attribute__((aligned(64))) Warp {
    u32 on[32];  // `active` as all-ones or zero per lane, so that masked writes vectorise
    u32 tid[3][32];
    u32 carry[32];
    u32 at[32];  // the step at which each parked lane goes on

    // What a step hands to the core, and gets back.
    u32 members[32], source[32], offered[32];
    u64 address[32];
    u8 *host[32];

    u8 *registers, *local;
    u32 index;
    u32 live;  // not exited, and so in exactly one of the next four
    u32 active, ready, at_collective, at_barrier;
    u32 branches;
    u32 last_sync;       // the clock at the latest bar.warp.sync
    u32 synced[32][32];  // the same for each pair of lanes
};

enum { MAX_CLUSTER = 8 };
enum { GLOBAL = 1, SHARED = 2, LOCAL = 4, PARAM = 8, GENERIC = 15 };
enum { LOAD = 0, STORE = 1, ATOMIC = 2, VOLATILE = 4 };

// Variable k has the address (k + 1) << WINDOW_BITS. The gaps turn an overrun into a fault, and the
// addresses fit the 32-bit registers that PTX may keep them in.
enum { WINDOW_BITS = 20 };
typedef struct {
    u32 space, offset, size;
} Variable;

// Mirrored by _Launch in kernel.py.
typedef struct {
    const Step *steps;
    const Variable *variables;
    const u8 *constants, *params;
    u32 variable_count, constant_bytes, register_bytes, local_bytes, shared_bytes, dynamic_bytes;
    u32 shared_grain;  // log2 of the narrowest access that can reach shared memory
    u32 has_barrier, strict, device;
    u32 cluster;  // blocks along x
    u32 nctaid[3], ntid[3];

    // Where the launch is, and after a fault where it stopped.
    u32 ctaid[3], fault_thread, fault_step;
    u64 bytes_read, bytes_written;  // of global memory, so far
    char message[256];
} Launch;

extern Launch gpu;
extern u32 gpu_votes[2];  // of the last bar.red: how many threads said no, and how many yes

INLINE u32 thread_of(const Warp *w, u32 lane) { return w->index * 32 + lane; }

// schedule.c
_Noreturn void gpu_fault(u32 thread, const Step *step, const char *format, ...);
const Step *gpu_diverge(Warp *w, const Step *step, u32 taken);
const Step *gpu_jump_table(Warp *w, const Step *step);
const Step *gpu_exit(Warp *w);
const Step *gpu_barrier(Warp *w, const Step *step, u32 yes);
const Step *gpu_cluster_barrier(Warp *w, const Step *step);
u32 gpu_gather(Warp *w, const Step *step);
void gpu_check_sources(Warp *w, const Step *step);

// memory.c
void gpu_locate(Warp *w, const Step *step, u32 spaces, u32 size, u32 access);

// global_memory.c
void gpu_global_begin_launch(void);
void gpu_global_begin_cluster_phase(int new_cluster);
void gpu_global_begin_phase(int new_block);
void gpu_global_locate(Warp *w, const Step *step, u32 lanes, u32 size, u32 access);
void gpu_fence(void);

// shared_memory.c
extern u8 *gpu_shared;
void gpu_shared_begin_launch(void);
void gpu_shared_begin_phase(u32 rank, int new_block);
void gpu_shared_end_phase(void);
void gpu_shared_check(Warp *w, const Step *step, u32 lane, u32 offset, u32 size, u32 access);
void gpu_sync_warp(Warp *w);
int gpu_warp_has_synced(const Warp *w);
