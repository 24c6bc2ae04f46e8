// The runtime's own kernels, for every target. They are written as generated ones are.
#pragma once

namespace ok {

#ifdef OK_ENTRY_copy
// Operands: 0 x, 1 result.
OK_KERNEL run(Row& row) {
  row.map([&](At& at) { at.store<1>(at.load<0>()); });
}
#endif

#ifdef OK_ENTRY_add
// Operands: 0 x, 1 y, 2 result.
OK_KERNEL run(Row& row) {
  row.map([&](At& at) { at.store<2>(at.load<0>() + at.load<1>()); });
}
#endif

#ifdef OK_ENTRY_square
// Operands: 0 x, 1 result.
OK_KERNEL run(Row& row) {
  row.map([&](At& at) { at.store<1>(at.load<0>() * at.load<0>()); });
}
#endif

#ifdef OK_ENTRY_fold
// The second stage of a sum over broadcast axes. Operands: 0 partial sums, 1 divisor, 2 result.
OK_KERNEL run(Row& row) {
  const F total = row.reduce<Sum>([&](At& at) { return terms(at.load<0>()); })[0];
  row.store<2>(where(row.given<1>(), div(total, row.load<1>()), total));
}
#endif

}  // namespace ok
