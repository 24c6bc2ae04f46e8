// What a pass over a row accumulates, on every target. Include the target's lanes.h first.
#pragma once

namespace ok {

struct Sum {
  OK_FN F identity() { return num(0); }
  OK_FN F join(F a, F b) { return a + b; }
};

struct Max {
  OK_FN F identity() { return num(-INF); }
  OK_FN F join(F a, F b) { return maximum(a, b); }
};

struct Min {
  OK_FN F identity() { return num(INF); }
  OK_FN F join(F a, F b) { return minimum(a, b); }
};

// One value for each of a pass's reductions.
template <int count>
struct Terms {
  F values[count];

  F operator[](int place) const { return values[place]; }
};

template <class... Values>
OK_FN Terms<sizeof...(Values)> terms(Values... values) {
  return {{values...}};
}

template <int... places>
struct Places {};

template <int count, int... places>
struct Counted : Counted<count - 1, count - 1, places...> {};
template <int... places>
struct Counted<0, places...> {
  using Type = Places<places...>;
};

// The type at a place in a list of types; `Missing` past its end.
template <int place, class Missing, class... Types>
struct TypeAt {
  using Type = Missing;
};
template <class Missing, class First, class... Rest>
struct TypeAt<0, Missing, First, Rest...> {
  using Type = First;
};
template <int place, class Missing, class First, class... Rest>
struct TypeAt<place, Missing, First, Rest...> : TypeAt<place - 1, Missing, Rest...> {};

}  // namespace ok
