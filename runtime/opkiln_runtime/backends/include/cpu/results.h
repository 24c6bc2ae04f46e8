// Puts what the last pass has computed where each result's mode says.
#pragma once

#include "cpu/at.h"

namespace ok::detail {

// The sum of a result that has the mode TOTAL. In an array, g++ would clear the others too for each row.
template <int place, bool = MODE<place> == TOTAL>
struct Total : Accumulator<Sum> {};
template <int place>
struct Total<place, false> {};

// For one run of one row.
template <int... places>
class Results<Places<places...>> : Total<places>... {
 public:
  OK_METHOD explicit Results(const Cursor& row) : row(row) {}

  // One vector, or all those in flight.
  template <class... Ats>
  OK_METHOD void put(const Ats&... ats) {
    (put_result<places>(ats...), ...);
  }

  OK_METHOD void finish() const { (put_total<places>(), ...); }

 private:
  const Cursor& row;

  template <int place, class... Ats>
  OK_METHOD void put_result(const Ats&... ats) {
    constexpr Mode mode = place < OK_READS ? ABSENT : MODE<place>;
    if (!(ats.stored[place] && ...)) return;  // it is a per-row result
    if constexpr (mode == VECTOR) {
      if constexpr (!ACROSS && sizeof...(ats) == WAYS) {
        put_group<place>(ats...);
      } else {
        (store_some(row.address<place>(ats.index), ats.results[place], ats.count), ...);
      }
    }
    if constexpr (mode == ADD) (add_to<place>(ats), ...);
    if constexpr (mode == TOTAL) Total<place>::absorb((where(first_lanes(ats.count), ats.results[place], num(0)) + ...));
  }

  template <int place>
  OK_METHOD void put_group(const At& a, const At& b, const At& c, const At& d) const {
    store_pair(row.address<place>(a.index), a.results[place], b.results[place], row.stream);
    store_pair(row.address<place>(c.index), c.results[place], d.results[place], row.stream);
  }

  template <int place>
  OK_METHOD void add_to(const At& at) const {
    auto* partial = row.address<place>(at.index);
    const int count = ACROSS ? LANES : at.count;
    const F term = ACROSS ? where(first_lanes(at.count), at.results[place], num(0)) : at.results[place];
    store_some(partial, row.first ? term : load_some(partial, count) + term, count);
  }

  template <int place>
  OK_METHOD void put_total() const {
    if constexpr (MODE<place> == TOTAL) store_one(row.address<place>(0), sum_lanes(Total<place>::lanes()));
  }
};

using RowResults = Results<AllPlaces>;

}  // namespace ok::detail
