// Puts what the last pass has computed where each result's mode says.
#pragma once

#include "cpu/at.h"

namespace ok::detail {

// The sum of a result that has the mode TOTAL. In an array, g++ would clear the others too for each row.
template <int slot, bool = MODE<slot> == TOTAL>
struct Total : Accumulator<Sum> {};
template <int slot>
struct Total<slot, false> {};

// For one run of one row or, across, for a run in each lane.
template <int... places>
class Results<Places<places...>> : Total<places>... {
 public:
  // One vector, or all those in flight.
  template <class... Ats>
  OK_METHOD void put(const Ats&... ats) {
    (put_result<places>(ats...), ...);
  }

  OK_METHOD void finish(const Cursor& row) const { (put_total<places>(row), ...); }

 private:
  template <int slot, class... Ats>
  OK_METHOD void put_result(const Ats&... ats) {
    constexpr Mode mode = slot < OK_READS ? ABSENT : MODE<slot>;
    if (!(ats.stored[slot] && ...)) return;  // it is a per-row result
    if constexpr (mode == VECTOR) {
      if constexpr (!ACROSS && sizeof...(ats) == WAYS) {
        put_group<slot>(ats...);
      } else if constexpr (INTERLEAVED && sizeof...(ats) == WAYS) {
        (put_interleaved<slot>(ats), ...);
      } else {
        (store_some(ats.row.template address<slot>(ats.index), ats.results[slot], ats.count), ...);
      }
    }
    if constexpr (mode == ADD) (add_to<slot>(ats), ...);
    if constexpr (mode == TOTAL) Total<slot>::absorb((where(first_lanes(ats.count), ats.results[slot], num(0)) + ...));
  }

  template <int slot>
  OK_METHOD void put_group(const At& a, const At& b, const At& c, const At& d) const {
    const Cursor& row = a.row;
    store_pair(row.address<slot>(a.index), a.results[slot], b.results[slot], row.stream);
    store_pair(row.address<slot>(c.index), c.results[slot], d.results[slot], row.stream);
  }

  template <int slot>
  OK_METHOD void put_interleaved(const At& at) const {
    if (at.row.stream) return stream(at.row.address<slot>(at.index), at.results[slot]);
    __builtin_prefetch(at.row.address<slot>(at.index + AHEAD<slot>));
    store(at.row.address<slot>(at.index), at.results[slot]);
  }

  template <int slot>
  OK_METHOD void add_to(const At& at) const {
    auto* partial = at.row.address<slot>(at.index);
    const int count = ACROSS ? LANES : at.count;
    const F term = ACROSS ? where(first_lanes(at.count), at.results[slot], num(0)) : at.results[slot];
    store_some(partial, at.row.first ? term : load_some(partial, count) + term, count);
  }

  template <int slot>
  OK_METHOD void put_total(const Cursor& row) const {
    if constexpr (MODE<slot> == TOTAL && ACROSS) store_some(row.address<slot>(0), Total<slot>::lanes(), row.lanes);
    if constexpr (MODE<slot> == TOTAL && !ACROSS) store_one(row.address<slot>(0), sum_lanes(Total<slot>::lanes()));
  }
};

using RowResults = Results<AllPlaces>;

}  // namespace ok::detail
