// A costly value that depends on one 16-bit input has only 65,536 cases, and fetching one takes about half the
// time of an exponential. A kernel fills its tables with its own steps, so they change no value.
#pragma once

#include "cpu/storage.h"
#include "terms.h"

namespace ok::detail {

constexpr int PATTERNS = 1 << 16;

// A table is never rewritten, so that threads need no lock. Calls with yet other params compute their values.
template <int columns, int params>
class Tables {
 public:
  // The table for these params. Null while another thread fills it, or if there is no room for it.
  template <class Fill>
  OK_METHOD __attribute__((flatten)) const Real* find(const Real* wanted, Fill fill) {
    for (int table = 0; table < MOST; table++) {
      int state = __atomic_load_n(&states[table], __ATOMIC_ACQUIRE);
      if (state == FREE) {
        if (!__sync_bool_compare_and_swap(&states[table], FREE, FILLING)) break;
        for (int slot = 0; slot < params; slot++) keys[table][slot] = resize<Word>(wanted[slot]);
        fill(entries[table]);
        __atomic_store_n(&states[table], state = READY, __ATOMIC_RELEASE);
      }
      if (state != READY) break;
      bool matches = true;
      for (int slot = 0; slot < params; slot++) matches &= keys[table][slot] == resize<Word>(wanted[slot]);
      if (matches) return entries[table];
    }
    return nullptr;
  }

 private:
  static constexpr int MOST = 4;
  enum { FREE, FILLING, READY };

  int states[MOST];
  Word keys[MOST][params + 1];
  alignas(64) Real entries[MOST][PATTERNS * columns];
};

typedef u16 Pattern __attribute__((aligned(1)));

// Both values of entries 0, 1, 4, 5, 8, 9..., so that sorting them never crosses a 16-byte boundary.
template <int... lanes>
OK_FN F fetch_pairs(const Real* table, const Pattern* patterns, Places<lanes...>) {
  return (F)Doubles{((const double*)table)[patterns[lanes / 2 * 4 + lanes % 2]]...};
}

// Lane by lane. Gather instructions take twice as long on AMD's processors, and longer on many of Intel's.
template <int nth, int... lanes>
OK_FN F fetch(const Real* table, int columns, const Pattern* patterns, Places<lanes...>) {
  if (columns == 1) return F{table[patterns[lanes]]...};
  using Half = Counted<OK_VECTOR_BYTES / 8>::Type;
  const F a = fetch_pairs(table, patterns, Half{}), b = fetch_pairs(table, patterns + 2, Half{});
  return OK_SHUFFLE(Bits, a, b, (lanes / 4 * 4 + lanes % 2 * 2 + lanes / 2 % 2 * LANES + nth)...);
}

}  // namespace ok::detail
