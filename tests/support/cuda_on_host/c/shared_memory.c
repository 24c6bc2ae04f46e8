// Finds races and uninitialised reads in shared memory.
//
// Two accesses are ordered if a barrier lies between them, or a bar.warp.sync that names both lanes.
// The verdict does not depend on the order in which the warps happened to run.
#include <string.h>

#include "warp.h"

enum { CAPACITY = 228 * 1024, MANY_WARPS = 32 };

typedef struct {
    u32 written_at, read_at;  // by the clock
    u32 reader_lanes;
    u16 writer, reader_warp;
} Cell;

// For each block of a cluster.
static struct {
    u8 bytes[CAPACITY] __attribute__((aligned(64)));
    Cell cells[CAPACITY];
    u32 start;
} blocks[MAX_CLUSTER], *block;

u8 *gpu_shared;
static u32 clock_now, phase_start;

// Reported when the phase ends: if another thread writes the cell by then, the real mistake is a race.
static const Step *blank_read;
static u32 blank_reader;

void gpu_shared_begin_launch(void) {
    for (u32 rank = 0; rank < gpu.cluster; rank++)
        memset(blocks[rank].cells, 0, ((gpu.shared_bytes >> gpu.shared_grain) + 1) * sizeof(Cell));
    clock_now = 0;
    blank_read = 0;
}

void gpu_shared_begin_phase(u32 rank, int new_block) {
    block = &blocks[rank];
    gpu_shared = block->bytes;
    phase_start = ++clock_now;
    if (new_block) block->start = phase_start;
}

void gpu_shared_end_phase(void) {
    if (blank_read) gpu_fault(blank_reader, blank_read, "uninitialised read of shared memory");
}

void gpu_sync_warp(Warp *w) {
    w->last_sync = ++clock_now;
    EACH_LANE(l, w->active) {
        u32 peers = w->members[l] & w->active;
        for (u32 k = 0; k < 32; k++) w->synced[l][k] = peers >> k & 1 ? clock_now : w->synced[l][k];
    }
}

int gpu_warp_has_synced(const Warp *w) { return w->last_sync > phase_start; }

// Those of `lanes`, in the same warp, whose access at `time` is not ordered before what `lane` does now.
static u32 unordered(const Warp *w, u32 lane, u32 lanes, u32 time) {
    lanes &= ~(1u << lane);
    if (w->last_sync > time)
        EACH_LANE(k, lanes) if (w->synced[lane][k] > time) lanes &= ~(1u << k);
    return lanes;
}

void gpu_shared_check(Warp *w, const Step *step, u32 lane, u32 offset, u32 size, u32 access) {
    u32 thread = thread_of(w, lane);
    Cell *cell = block->cells + (offset >> gpu.shared_grain);
    for (Cell *end = cell + (size >> gpu.shared_grain); cell < end; cell++) {
        if (cell->written_at >= phase_start &&
            (cell->writer / 32 != w->index || unordered(w, lane, 1u << cell->writer % 32, cell->written_at)))
            gpu_fault(thread, step, "shared-memory race with a write by thread %u", cell->writer);

        int recent = cell->read_at >= phase_start, other_warp = recent && cell->reader_warp != w->index;
        u32 other_lanes = recent && !other_warp ? unordered(w, lane, cell->reader_lanes, cell->read_at) : 0;
        if (access & (STORE | ATOMIC) && (other_warp || other_lanes))
            gpu_fault(thread, step, "shared-memory race with a read by another thread");

        if (access & STORE) {
            cell->written_at = clock_now;
            cell->writer = thread;
            continue;
        }
        if (cell->written_at < block->start && !blank_read) blank_read = step, blank_reader = thread;
        if (access & ATOMIC) continue;  // atomics do not race with each other, so they leave no trace
        cell->read_at = clock_now;
        cell->reader_warp = other_warp ? MANY_WARPS : w->index;
        cell->reader_lanes = other_lanes | 1u << lane;
    }
}
