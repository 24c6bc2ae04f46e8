// Sums of functions of x - max(x), taken in the pass that finds the max. The tool's graph/online.py explains them.
#pragma once

#include "cuda/reduce.h"
#include "maths.h"

namespace ok {

using RunningSum = detail::Accumulator<Sum>;

OK_FN F lowest() { return detail::by_precision(-0x1.fffffep127, -0x1.fffffffffffffp1023); }
OK_FN F finite_or_zero(F x) { return abs(x) == num(INF) ? 0 : x; }

// A rise of the max, which adds `step` to every x - max so far, and multiplies their exponentials by `power`.
class Rise {
 public:
  F step, power;

  OK_METHOD Rise(F from, F to) : step(at_least(from - to, lowest())), power(exp(step)) {
    // All the terms would share the step's rounding error, so it would not average out.
    const F taken = step - from, lost = (from - (step - taken)) - (to + taken);
    if (!OK_ESTIMATES && step < 0 && abs(lost) < 1) power = fma(power, lost, power);
  }

  // sum = power * sum + added. A small change is added as a term: as a factor, its error would grow with each rise.
  OK_METHOD void scale(RunningSum& sum, F added = 0) const {
    const bool is_small = (abs(step) < num(detail::LN2 / 2)) & (abs(sum.value) < num(INF));
    const F factor = is_small ? 1 : power;
    if (is_small) added = fma(sum.value + sum.lost, detail::expm1_small(step), added);
    sum.value *= factor, sum.lost *= factor;
    sum.absorb(added);
  }
};

namespace detail {

template <int>
using SumAt = Sum;
template <class>
struct SumsAt;
template <int... places>
struct SumsAt<Places<places...>> : TotalsOf<SumAt<places>...> {};
template <int count>
using SumsOf = SumsAt<typename Counted<count>::Type>;

// `count` of the terms of `a` and then `b`.
template <int count, int length, int other = 1>
OK_FN Terms<count> leading(const Terms<length>& a, const Terms<other>& b = {}) {
  Terms<count> found;
#pragma unroll
  for (int place = 0; place < count; place++) found.values[place] = place < length ? a[place] : b[place - length];
  return found;
}

// A thread's part of an online pass. `Firsts` has the maxima, and any other reduction that does not read them.
template <class FirstTotals, int count, class Update>
class Online {
 public:
  using Firsts = FirstTotals;
  using Peaks = typename Firsts::Values;
  using Sums = SumsOf<count>;

  Peaks peaks = bounded(Firsts::identity());  // what the sums are taken against

  OK_METHOD explicit Online(const Update& update) : update(update) {}

  // Starts from what `write` left.
  OK_METHOD Online(const Update& update, const F* from, i64 pitch) : update(update) {
    firsts.absorb(Firsts::read(from, pitch));
    peaks = bounded(firsts.total());
    add(Sums::read(from + Firsts::count * pitch, pitch));
  }

  OK_FN void write(F* to, i64 pitch, const Terms<Firsts::count + count>& joined) {
#pragma unroll
    for (int place = 0; place < Firsts::count + count; place++) to[place * pitch] = joined[place];
  }

  OK_METHOD void raise(const Peaks& terms) {
    firsts.absorb(terms);
    move_to(bounded(firsts.total()));
  }

  OK_METHOD void add(const Terms<count>& terms) {
#pragma unroll
    for (int place = 0; place < count; place++) sums[place].absorb(terms[place]);
  }

  OK_METHOD void merge(Online other) {
    raise(other.firsts.total());
    other.move_to(peaks);
    add(other.totals());
  }

  // Joins the parts of several threads, by `join(Totals, values)`. With `is_whole` they are all of a row.
  template <class Join>
  OK_METHOD Terms<Firsts::count + count> finish(Join join, bool is_whole) {
    const Peaks found = join(Firsts{}, firsts.total());
    move_to(is_whole ? found : bounded(found));
    return leading<Firsts::count + count>(found, join(Sums{}, totals()));
  }

 private:
  const Update& update;
  Firsts firsts;
  RunningSum sums[count];

  // While every x so far is -inf, x - max must be -inf and not NaN.
  OK_FN Peaks bounded(Peaks values) {
#pragma unroll
    for (int place = 0; place < Firsts::count; place++) values.values[place] = at_least(values[place], lowest());
    return values;
  }

  OK_METHOD Terms<count> totals() const {
    Terms<count> found;
#pragma unroll
    for (int place = 0; place < count; place++) found.values[place] = sums[place].total();
    return found;
  }

  OK_METHOD void move_to(const Peaks& higher) {
    update(peaks, higher, totals(), sums);
    peaks = higher;
  }
};

}  // namespace detail
}  // namespace ok
