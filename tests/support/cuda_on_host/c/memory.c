// Turns each active lane's address into a host pointer, or faults.
#include "warp.h"

static const char *name_of(u32 space) {
    return space == SHARED ? "shared" : space == LOCAL ? "local" : "parameter";
}

static u8 *locate_variable(Warp *w, const Step *step, u32 lane, u32 spaces, u32 size, u32 access) {
    u64 address = w->address[lane], number = (address >> WINDOW_BITS) - 1;
    u32 thread = thread_of(w, lane), offset = address & ((1 << WINDOW_BITS) - 1);
    if (number >= gpu.variable_count || !(gpu.variables[number].space & spaces))
        gpu_fault(thread, step, "out-of-bounds access: nothing is at address %#lx", address);
    Variable variable = gpu.variables[number];
    if (variable.size == ~0u) variable.size = gpu.dynamic_bytes;
    if (offset + size > variable.size)
        gpu_fault(thread, step, "out-of-bounds access: %u bytes at offset %u of a %u-byte %s variable", size,
                  offset, variable.size, name_of(variable.space));
    offset += variable.offset;
    if (variable.space == LOCAL) return w->local + lane * gpu.local_bytes + offset;
    if (variable.space == SHARED) {
        gpu_shared_check(w, step, lane, offset, size, access);
        return gpu_shared + offset;
    }
    if (access & (STORE | ATOMIC)) gpu_fault(thread, step, "write to a kernel parameter");
    return (u8 *)gpu.params + offset;
}

void gpu_locate(Warp *w, const Step *step, u32 spaces, u32 size, u32 access) {
    u32 misaligned = 0, global = 0;
    for (u32 l = 0; l < 32; l++) {
        misaligned |= (u32)(((u32)w->address[l] & (size - 1)) != 0) << l;
        global |= (u32)((u32)(w->address[l] >> 32) != 0) << l;
    }
    EACH_LANE(l, misaligned & w->active)
        gpu_fault(thread_of(w, l), step, "misaligned access: %u bytes at address %#lx", size, w->address[l]);
    global &= spaces & GLOBAL ? w->active : 0;
    if (global) gpu_global_locate(w, step, global, size, access);
    EACH_LANE(l, w->active & ~global) w->host[l] = locate_variable(w, step, l, spaces, size, access);
}
