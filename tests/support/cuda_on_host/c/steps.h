// The vocabulary of generated steps. Inside a loop, `l` is the lane and R32(k) or R64(k) is operand k.
#pragma once
#include "approximate.h"

#define STEP(name, ...)                                \
    const Step *name(Warp *w, const Step *step) {      \
        const Step s = *step;                          \
        u8 *const registers = w->registers;            \
        __VA_ARGS__;                                   \
        return step + 1;                               \
    }

#define R32(k) ((u32 *)(registers + s.slot[k]))[l]
#define R64(k) ((u64 *)(registers + s.slot[k]))[l]
#define LET __auto_type

// All 32 lanes, for the vectoriser. Idle lanes compute on stale values, so the body must not trap.
#define LANES(...) \
    _Pragma("GCC ivdep") for (u32 l = 0; l < 32; l++) { const s32 on = w->on[l]; __VA_ARGS__; }

// One active lane at a time, for bodies that touch memory or call out.
#define ACTIVE(...) EACH_LANE(l, w->active) { const s32 on = -1; __VA_ARGS__; }

#define PUT(target, ...)                                                  \
    {                                                                     \
        __typeof__(target) value_ = (__VA_ARGS__), on_ = on;              \
        target = (value_ & on_) | (target & ~on_);                        \
    }

#define ROUNDED(mode, ...) gpu_set_rounding(mode); __VA_ARGS__; gpu_set_rounding(NEAREST)

#define BALLOT(predicate) ({ u32 yes_ = 0; LANES(yes_ |= (u32)(predicate) << l) yes_ & w->active; })

// Memory

#define LOCATE(base, spaces, size, access)                            \
    LANES(w->address[l] = (__typeof__(base))(base + s.immediate))     \
    gpu_locate(w, step, spaces, size, access);

#define CELL(type, k) ((type *)w->host[l])[k]
#define PARAMETER(type, k) ((const type *)(gpu.params + s.immediate))[k]

// Control flow

enum { BRANCH_LIMIT = 1 << 27 };

#define BRANCH(predicate)                                                                   \
    u32 taken = BALLOT(predicate);                                                          \
    if (++w->branches == BRANCH_LIMIT)                                                      \
        gpu_fault(thread_of(w, __builtin_ctz(w->active)), step, "endless loop");            \
    if (taken == w->active) return step + s.immediate;                                      \
    if (taken) return gpu_diverge(w, step, taken)

#define JUMP_TABLE(choice) LANES(w->source[l] = choice) return gpu_jump_table(w, step)
#define EXIT return gpu_exit(w)
#define BARRIER(predicate) return gpu_barrier(w, step, BALLOT(predicate))
#define CLUSTER_BARRIER return gpu_cluster_barrier(w, step)
#define FAULT(message) gpu_fault(thread_of(w, __builtin_ctz(w->active)), step, message)

// Warp collectives

#define GATHER(mask) LANES(w->members[l] = mask) if (!gpu_gather(w, step)) return STOP;
#define PEERS (w->members[l] & w->active)

// The lane that a shuffle reads, or -1 where that is outside the segment.
enum { UP, DOWN, BFLY, IDX };
INLINE s32 shuffle_source(int mode, s32 lane, s32 b, s32 c) {
    s32 segment = c >> 8 & 31, first = lane & segment, limit = first | (c & 31 & ~segment);
    b &= 31;
    s32 source = (s32[]){lane - b, lane + b, lane ^ b, first | (b & ~segment)}[mode];
    return (mode == UP ? source >= limit : source <= limit) ? source : -1;
}

#define SHUFFLE(mode, value, b, c, ...)                                           \
    s32 sources[32];                                                              \
    LANES(sources[l] = shuffle_source(mode, l, b, c); w->offered[l] = value;      \
          w->source[l] = sources[l] < 0 ? l : sources[l])                         \
    gpu_check_sources(w, step);                                                   \
    LANES(u32 received = w->offered[w->source[l]], in_range = sources[l] >= 0; __VA_ARGS__)

// Runs the body with `peer` set to the value of each lane `k` in the mask, then `finish`.
#define FOLD(type, value, start, body, finish)                                    \
    type values[32];                                                              \
    LANES(values[l] = value)                                                      \
    ACTIVE(type own = values[l]; LET total = start;                               \
           EACH_LANE(k, PEERS) { type peer = values[k]; total = body; } finish)
