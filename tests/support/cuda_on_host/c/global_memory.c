// Device allocations, with a stamp per byte that says who wrote it last.
//
// A device address is a table index and an offset, never a host pointer: finding the allocation takes
// one shift, an overrun cannot reach a neighbour, and a freed address stays invalid for a long time.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "scalar.h"

// Indices below FIRST would look like host addresses. Data starts mid-span so that an underrun is seen as one.
enum { SPAN_BITS = 36, FIRST = 1 << 12, COUNT = 1 << 18 };
#define ORIGIN (1ull << (SPAN_BITS - 1))

typedef struct {
    u8 *bytes;
    u32 *stamps;
    u64 size;
    u64 blank;  // how many bytes were never written; once there are none, NEVER means EARLIER
    u32 device;
    u32 stored_by;  // `launch_start` of the last launch that wrote here
} Allocation;

// Every other stamp is a phase's start plus a thread's index. A phase is a block between two barriers.
enum { NEVER, EARLIER, FIRST_STAMP };

static Allocation table[COUNT];
static u32 cursor = FIRST, launch_start, cluster_start, cluster_phase_start, block_start, phase_start, next_stamp = FIRST_STAMP;
static int fenced;
static char problem[160];

// Otherwise page faults on a fresh output cost more than the kernel that fills it.
static void ask_for_huge_pages(void *start, u64 size) {
    if (size >= 4 << 20) madvise((void *)((u64)start & -4096), size, MADV_HUGEPAGE);
}

u64 gpu_allocate(u64 size, u32 device) {
    for (u32 tries = 0; table[cursor].bytes; tries++) {
        if (tries == COUNT) return 0;
        cursor = cursor + 1 < COUNT ? cursor + 1 : FIRST;
    }
    u8 *bytes = size < ORIGIN ? malloc(size + 1) : NULL;
    u32 *stamps = bytes ? calloc(size + 1, sizeof *stamps) : NULL;
    if (!stamps) return free(bytes), 0;
    ask_for_huge_pages(bytes, size);
    ask_for_huge_pages(stamps, size * sizeof *stamps);
    u64 index = cursor;
    table[index] = (Allocation){bytes, stamps, size, size, device, 0};
    cursor = cursor + 1 < COUNT ? cursor + 1 : FIRST;
    return index << SPAN_BITS | ORIGIN;
}

INLINE Allocation *allocation_at(u64 address) {
    return &table[address >> SPAN_BITS < COUNT ? address >> SPAN_BITS : 0];
}

INLINE u64 offset_of(u64 address) { return (address & (2 * ORIGIN - 1)) - ORIGIN; }

INLINE int holds(const Allocation *a, u64 offset, u64 size) {
    return offset < a->size && size <= a->size - offset;
}

// Returns the size that was freed.
u64 gpu_free(u64 address) {
    Allocation *a = allocation_at(address);
    u64 size = a->size;
    free(a->bytes);
    free(a->stamps);
    *a = (Allocation){0};
    return size;
}

// -1 for an address that is not in a live allocation.
int gpu_device_of(u64 address) {
    const Allocation *a = allocation_at(address);
    return a->bytes ? (int)a->device : -1;
}

const char *gpu_problem(void) { return problem; }

static const char *describe_miss(u64 address, u64 size) {
    const Allocation *a = allocation_at(address);
    if (!a->bytes)
        snprintf(problem, sizeof problem, "out-of-bounds access: address %#lx is freed or not device memory",
                 address);
    else if (!holds(a, offset_of(address), size))
        snprintf(problem, sizeof problem, "out-of-bounds access: %lu bytes at offset %ld of a %lu-byte allocation",
                 size, offset_of(address), a->size);
    else
        snprintf(problem, sizeof problem, "wrong device: memory of device %u used on device %u", a->device,
                 gpu.device);
    return problem;
}

static const char *describe_blank(const Allocation *a, u64 offset) {
    snprintf(problem, sizeof problem, "uninitialised read of global memory: offset %lu of a %lu-byte allocation",
             offset, a->size);
    return problem;
}

// The host's view of a range that a copy is about to read or write. NULL sets gpu_problem.
u8 *gpu_host_view(u64 address, u64 size, int write) {
    Allocation *a = allocation_at(address);
    u64 offset = offset_of(address);
    if (!holds(a, offset, size)) return describe_miss(address, size), NULL;
    if (write && size == a->size) a->blank = 0;
    for (u64 i = offset; a->blank && i < offset + size; i++) {
        if (a->stamps[i] != NEVER) continue;
        if (!write) return describe_blank(a, i), NULL;
        a->stamps[i] = EARLIER;
        a->blank--;
    }
    return a->bytes + offset;
}

static void restart_stamps(void) {
    for (Allocation *a = table; a < table + COUNT; a++) {
        if (!a->stored_by) continue;
        for (u64 i = 0; i < a->size; i++)
            if (a->stamps[i] > EARLIER) a->stamps[i] = EARLIER;
        a->stored_by = 0;
    }
    launch_start = cluster_start = cluster_phase_start = block_start = next_stamp = FIRST_STAMP;
}

void gpu_global_begin_launch(void) {
    launch_start = next_stamp;
    fenced = 0;
}

// What a cluster wrote before its last barrier, all its blocks may read.
void gpu_global_begin_cluster_phase(int new_cluster) {
    cluster_phase_start = next_stamp;
    if (new_cluster) cluster_start = next_stamp;
}

void gpu_global_begin_phase(int new_block) {
    if (next_stamp > ~0u - 1024) restart_stamps();
    phase_start = next_stamp;
    if (new_block) block_start = phase_start;
    next_stamp += gpu.ntid[0] * gpu.ntid[1] * gpu.ntid[2];
}

// A fence means that threads hand data over on purpose, in a way that the stamps cannot judge.
void gpu_fence(void) { fenced = 1; }

// The slow path, for bytes that are blank or were written in this launch.
static void examine(Warp *w, const Step *step, u32 lane, const Allocation *a, u64 offset, u32 size, u32 access) {
    u32 thread = thread_of(w, lane);
    const char *verb = access & STORE ? "write" : "read";
    for (u64 i = offset; i < offset + size; i++) {
        u32 stamp = a->stamps[i], writer = stamp - phase_start;
        if (stamp == NEVER && a->blank && !(access & STORE)) gpu_fault(thread, step, "%s", describe_blank(a, i));
        if (stamp < launch_start || !gpu.strict || fenced || access & VOLATILE) continue;
        if (stamp >= cluster_start && stamp < cluster_phase_start) continue;
        if (stamp < block_start)
            gpu_fault(thread, step, "global-memory race: %s of offset %lu, which another block wrote", verb, i);
        if (stamp >= phase_start && writer != thread && !(writer / 32 == w->index && gpu_warp_has_synced(w)))
            gpu_fault(thread, step, "global-memory race: %s of offset %lu, which thread %u wrote", verb, i, writer);
    }
}

INLINE void locate_sized(Warp *w, const Step *step, u32 lanes, const u32 size, u32 access) {
    const u32 device = gpu.device, start = launch_start, first_stamp = phase_start + thread_of(w, 0);
    EACH_LANE(l, lanes) {
        Allocation *a = allocation_at(w->address[l]);
        u64 offset = offset_of(w->address[l]);
        if (!holds(a, offset, size) || a->device != device)
            gpu_fault(thread_of(w, l), step, "%s", describe_miss(w->address[l], size));
        w->host[l] = a->bytes + offset;
        if (!(access & STORE) && !a->blank && a->stored_by != start) continue;

        u32 *stamps = a->stamps + offset, own = first_stamp + l, blank = 0, foreign = 0;
        for (u32 i = 0; i < size; i++) {
            blank += stamps[i] == NEVER;
            foreign += (stamps[i] >= start) & (stamps[i] != own);
        }
        if (!a->blank) blank = 0;
        if (foreign || (blank && !(access & STORE))) examine(w, step, l, a, offset, size, access);
        if (!(access & STORE)) continue;
        for (u32 i = 0; i < size; i++) stamps[i] = own;
        a->blank -= blank;
        a->stored_by = start;
    }
}

// One copy per size, so that the loops over stamps become a few vector instructions.
void gpu_global_locate(Warp *w, const Step *step, u32 lanes, u32 size, u32 access) {
    u64 *moved = access & STORE ? &gpu.bytes_written : &gpu.bytes_read, highest = 0;
    EACH_LANE(l, lanes) {  // lanes with one address share the access
        u32 is_new = 1;
        if (w->address[l] > highest) highest = w->address[l];
        else for (u32 k = 0; k < l && is_new; k++) is_new = !(lanes >> k & 1) || w->address[k] != w->address[l];
        *moved += size * is_new;
    }
    switch (size) {
    case 2: return locate_sized(w, step, lanes, 2, access);
    case 4: return locate_sized(w, step, lanes, 4, access);
    case 8: return locate_sized(w, step, lanes, 8, access);
    case 16: return locate_sized(w, step, lanes, 16, access);
    default: return locate_sized(w, step, lanes, size, access);
    }
}
