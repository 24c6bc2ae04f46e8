// Whole numbers in float64, whatever the kernel's precision: positions and indices that are compared or stored.
// They are exact up to 2^53.
#pragma once

#include "cuda/storage.h"

namespace ok {

struct Exact {
  double value;
};

OK_FN Exact exact(F x) { return {x}; }
OK_FN Exact exact_num(double value) { return {value}; }
OK_FN F real(Exact x) { return F(x.value); }

OK_FN B operator<(Exact a, Exact b) { return a.value < b.value; }
OK_FN B operator<=(Exact a, Exact b) { return a.value <= b.value; }
OK_FN B operator>(Exact a, Exact b) { return a.value > b.value; }
OK_FN B operator>=(Exact a, Exact b) { return a.value >= b.value; }
OK_FN B operator==(Exact a, Exact b) { return a.value == b.value; }
OK_FN B operator!=(Exact a, Exact b) { return a.value != b.value; }

OK_FN Exact operator+(Exact a, Exact b) { return {a.value + b.value}; }
OK_FN Exact operator-(Exact a, Exact b) { return {a.value - b.value}; }
OK_FN Exact operator*(Exact a, Exact b) { return {a.value * b.value}; }
OK_FN Exact operator-(Exact x) { return exact_num(0) - x; }
OK_FN Exact div(Exact a, Exact b) { return {a.value / b.value}; }
OK_FN Exact fma(Exact a, Exact b, Exact c) { return a * b + c; }
OK_FN Exact abs(Exact x) { return {::fabs(x.value)}; }
OK_FN Exact floor(Exact x) { return {::floor(x.value)}; }
OK_FN Exact where(B condition, Exact yes, Exact no) { return {condition ? yes.value : no.value}; }
OK_FN Exact minimum(Exact a, Exact b) { return where((a < b) | (a != a), a, b); }
OK_FN Exact maximum(Exact a, Exact b) { return where((a > b) | (a != a), a, b); }

template <class T>
OK_FN Exact widen_exactly(T element) {
  if constexpr (sizeof(T) >= 4) {
    return {double(element)};
  } else {
    return exact(widen(element));
  }
}

// To int32 or int64. The conversion saturates.
template <class T>
OK_FN T narrow(Exact x) {
  if (x != x) return 0;
  return sizeof(T) == 4 ? __double2int_rz(x.value) : __double2ll_rz(x.value);
}

}  // namespace ok
