// Runs a grid: cluster after cluster, within a cluster each block until it reaches the cluster's barrier or ends,
// and within a block each warp until it reaches any barrier or ends. Most clusters are a single block.
// When a warp's lanes part, those furthest behind run first, which brings them together again.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "scalar.h"

Launch gpu;
u32 gpu_votes[2];

static Warp cluster_warps[MAX_CLUSTER][32], *warps;
static const Step *cluster_barrier;  // the one that the running block has reached
static u32 pending_votes[2];
static jmp_buf on_fault;

void gpu_fault(u32 thread, const Step *step, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(gpu.message, sizeof gpu.message, format, values);
    va_end(values);
    gpu.fault_thread = thread;
    gpu.fault_step = step - gpu.steps;
    longjmp(on_fault, 1);
}

static void activate(Warp *w, u32 lanes) {
    w->active = lanes;
    for (u32 l = 0; l < 32; l++) w->on[l] = -(lanes >> l & 1);
}

static void park(Warp *w, u32 *queue, u32 lanes, const Step *step) {
    u32 index = step - gpu.steps;
    *queue |= lanes;
    for (u32 l = 0; l < 32; l++) w->at[l] = lanes >> l & 1 ? index : w->at[l];
}

static u32 lanes_equal_to(const u32 values[32], u32 value) {
    u32 lanes = 0;
    for (u32 l = 0; l < 32; l++) lanes |= (u32)(values[l] == value) << l;
    return lanes;
}

static u32 earliest_ready(const Warp *w) {
    u32 earliest = ~0u;
    for (u32 l = 0; l < 32; l++) {
        u32 at = w->at[l] | ((w->ready >> l & 1) - 1);
        earliest = MIN(earliest, at);
    }
    return earliest;
}

const Step *gpu_diverge(Warp *w, const Step *step, u32 taken) {
    park(w, &w->ready, taken, step + step->immediate);
    park(w, &w->ready, w->active & ~taken, step + 1);
    return STOP;
}

// The table is the run of plain branches that follows the step.
const Step *gpu_jump_table(Warp *w, const Step *step) {
    EACH_LANE(l, w->active) {
        if (w->source[l] >= step->immediate) gpu_fault(thread_of(w, l), step, "branch index out of range");
        park(w, &w->ready, 1u << l, step + 1 + w->source[l]);
    }
    return STOP;
}

// A collective does not wait for lanes that have exited, so the waiting ones try again.
const Step *gpu_exit(Warp *w) {
    w->live &= ~w->active;
    w->ready |= w->at_collective;
    w->at_collective = 0;
    return STOP;
}

const Step *gpu_barrier(Warp *w, const Step *step, u32 yes) {
    pending_votes[0] += __builtin_popcount(w->active & ~yes);
    pending_votes[1] += __builtin_popcount(yes);
    park(w, &w->at_barrier, w->active, step);
    return STOP;
}

const Step *gpu_cluster_barrier(Warp *w, const Step *step) {
    cluster_barrier = step;
    return gpu_barrier(w, step, 0);
}

// Makes active the lanes whose whole mask has reached this step, and leaves the others waiting.
u32 gpu_gather(Warp *w, const Step *step) {
    u32 arrived = w->active, complete = 0;
    if (w->at_collective) arrived |= w->at_collective & lanes_equal_to(w->at, step - gpu.steps);
    for (u32 rest = arrived; rest;) {
        u32 mask = w->members[__builtin_ctz(rest)], group = rest & lanes_equal_to(w->members, mask);
        if (group & ~mask)
            gpu_fault(thread_of(w, __builtin_ctz(group & ~mask)), step,
                      "divergent shuffle or vote: the lane is not in its own mask %#010x", mask);
        if (group == (mask & w->live)) complete |= group;
        rest &= ~group;
    }
    w->at_collective &= ~complete;
    if (complete != arrived) park(w, &w->at_collective, arrived & ~complete, step);
    if (complete != w->active) activate(w, complete);
    return complete;
}

void gpu_check_sources(Warp *w, const Step *step) {
    u32 orphans = 0;
    for (u32 l = 0; l < 32; l++) orphans |= (~(w->members[l] & w->active) >> w->source[l] & 1) << l;
    EACH_LANE(l, orphans & w->active)
        gpu_fault(thread_of(w, l), step, "divergent shuffle: lane %u is read but takes no part", w->source[l]);
}

static void run_warp(Warp *w) {
    while (w->ready) {
        u32 first = earliest_ready(w);
        activate(w, w->ready & lanes_equal_to(w->at, first));
        w->ready &= ~w->active;
        const Step *step = gpu.steps + first, *others = w->ready ? gpu.steps + earliest_ready(w) : STOP;
        do step = step->run(w, step);
        while (step < others);
        if (step != STOP) park(w, &w->ready, w->active, step);
    }
    EACH_LANE(l, w->at_collective)
        gpu_fault(thread_of(w, l), gpu.steps + w->at[l],
                  "divergent shuffle or vote: not every lane of mask %#010x arrives", w->members[l]);
}

static u32 lanes_of(u32 warp, u32 threads) { return low_bits(MIN(threads - warp * 32, 32)); }

// Whole warps may have exited. All other threads must be at one barrier. Says whether any were.
static int release_barrier(u32 threads) {
    u32 barrier = ~0u;
    for (Warp *w = warps; w < warps + (threads + 31) / 32; w++) {
        if (!w->live) continue;
        u32 first = __builtin_ctz(w->live);
        if (barrier == ~0u) barrier = w->at[first];
        EACH_LANE(l, w->live & ~lanes_equal_to(w->at, barrier))
            gpu_fault(thread_of(w, l), gpu.steps + w->at[l], "divergent barrier: other threads wait at another");
        if (gpu.strict && w->live != lanes_of(w->index, threads))
            gpu_fault(thread_of(w, first), gpu.steps + barrier, "divergent barrier: part of the warp has exited");
        w->at_barrier = 0;
        park(w, &w->ready, w->live, gpu.steps + barrier + 1);
    }
    return barrier != ~0u;
}

// Gives the cluster's barrier at which the block stopped, or NULL if it ended.
static const Step *run_block(u32 threads, u32 rank, int is_new) {
    warps = cluster_warps[rank];
    Warp *end = warps + (threads + 31) / 32;
    for (Warp *w = warps; is_new && w < end; w++) {
        w->live = w->ready = lanes_of(w->index, threads);
        w->at_collective = w->at_barrier = w->branches = 0;
        memset(w->at, 0, sizeof w->at);
    }
    cluster_barrier = NULL;
    for (int first = 1, more = 1; more && !cluster_barrier; first = 0) {
        gpu_global_begin_phase(first);
        gpu_shared_begin_phase(rank, first && is_new);
        pending_votes[0] = pending_votes[1] = 0;
        for (Warp *w = warps; w < end; w++) run_warp(w);
        more = release_barrier(threads);
        gpu_shared_end_phase();
        memcpy(gpu_votes, pending_votes, sizeof gpu_votes);
    }
    return cluster_barrier;
}

static void run_cluster(u32 threads, u32 first_block) {
    const Step *barrier = NULL;
    do {
        int is_new = !barrier;
        gpu_global_begin_cluster_phase(is_new);
        for (u32 rank = 0; rank < gpu.cluster; rank++) {
            gpu.ctaid[0] = first_block + rank;
            const Step *reached = run_block(threads, rank, is_new);
            if (rank && reached != barrier)
                gpu_fault(0, reached ? reached : barrier, "divergent barrier: not every block of the cluster arrives");
            barrier = reached;
        }
    } while (barrier);
}

// Without a barrier each warp ends before the next starts, so all use one frame and it stays in cache.
static u8 *prepare_warps(u32 threads) {
    u32 count = (threads + 31) / 32, frames = gpu.has_barrier ? count * gpu.cluster : 1;
    size_t frame_bytes = (gpu.register_bytes + 32ull * gpu.local_bytes + 64) / 64 * 64;
    u8 *storage = aligned_alloc(64, frames * frame_bytes);
    if (!storage) return NULL;
    memset(storage, 0xff, frames * frame_bytes);
    for (u32 i = 0; i < count * gpu.cluster; i++) {
        Warp *w = &cluster_warps[i / count][i % count];
        w->index = i % count;
        w->registers = storage + i % frames * frame_bytes;
        w->local = w->registers + gpu.register_bytes;
        if (i < frames) memcpy(w->registers, gpu.constants, gpu.constant_bytes);
        if (w->last_sync) memset(w->synced, 0, sizeof w->synced);
        w->last_sync = 0;
        for (u32 l = 0; l < 32; l++) {
            u32 thread = thread_of(w, l), row = thread / gpu.ntid[0];
            w->tid[0][l] = thread % gpu.ntid[0];
            w->tid[1][l] = row % gpu.ntid[1];
            w->tid[2][l] = row / gpu.ntid[1];
        }
    }
    return storage;
}

// Returns 0, or 1 after a fault, which it describes in `launch`, or 2 if the host is out of memory.
int gpu_run(Launch *launch) {
    gpu = *launch;
    u32 threads = gpu.ntid[0] * gpu.ntid[1] * gpu.ntid[2];
    u8 *storage = prepare_warps(threads);
    if (!storage) return 2;
    gpu_global_begin_launch();
    gpu_shared_begin_launch();
    if (setjmp(on_fault)) {
        *launch = gpu;
        free(storage);
        return 1;
    }
    for (gpu.ctaid[2] = 0; gpu.ctaid[2] < gpu.nctaid[2]; gpu.ctaid[2]++)
        for (gpu.ctaid[1] = 0; gpu.ctaid[1] < gpu.nctaid[1]; gpu.ctaid[1]++)
            for (u32 first = 0; first < gpu.nctaid[0]; first += gpu.cluster) run_cluster(threads, first);
    *launch = gpu;
    free(storage);
    return 0;
}
