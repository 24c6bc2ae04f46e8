// What every optimiser's kernel does around its formula: master weights, scaled gradients and stochastic rounding.
//
// The generated `run` reads the param, the gradient and the state, and writes the param and the state. Here it
// is given a Row and an At of its own, which also use the operands that `update_kernel` in spec/kernel.py adds.
// An option whose operand is absent compiles to nothing.
#pragma once

namespace ok {
namespace update {

using detail::Element, detail::MODE;

constexpr int PARAM = 0, GRADIENT = 1, MASTER = OK_READS - 5, SCALE = MASTER + 1, SEED = MASTER + 2, NUMBERING = MASTER + 4;
constexpr int NEW_PARAM = OK_READS, NEW_MASTER = detail::OPERANDS - 1;
constexpr int FORMULA_READS = MASTER;

// MurmurHash3's finaliser. It is a bijection, so an element's draw is as uniform as the offset that each step adds
// to its index. Philox would take as long as the rest of the update.
template <class T>
OK_FN T mix(T bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

// The gap above 1 in a half-precision type, and its least normal number.
template <class T>
constexpr double EPSILON = 0x1p-10;
template <class T>
constexpr double LEAST_NORMAL = 0x1p-14;
template <>
constexpr double EPSILON<bf16> = 0x1p-7;
template <>
constexpr double LEAST_NORMAL<bf16> = 0x1p-126;

// The power of two that the type's exponent stands for at x. Its numbers there are EPSILON times that apart.
template <class T>
OK_FN F binade(F x) {
  return maximum(from_bits(to_bits(x) & to_bits(num(INF))), num(LEAST_NORMAL<T>));
}

// One of the two numbers that x lies between, with chances that make the mean x.
// Every step is exact. Inverting the exponent's bits gives 2 / power, with no division.
template <class T, class Random>
OK_FN F round_at_random(T, F x, Random bits) {
  const F power = binade<T>(x), twice_inverse = from_bits(to_bits(power) ^ to_bits(num(INF)));
  const F steps = abs(x) * twice_inverse * num(0.5 / EPSILON<T>), below = floor(steps);
  const F rounded = where(fraction(bits) < steps - below, below + num(1), below) * num(EPSILON<T>) * power;
  return where(abs(x) < num(INF), copysign(rounded, x), x);
}

#if !OK_DOUBLE
// A bfloat16 is the high half of a float, so random bits in the low half carry with just that chance.
OK_FN F round_at_random(bf16, F x, Bits bits) { return where(x == x, from_bits((to_bits(x) + (bits >> 16)) & 0xffff0000u), x); }

// So it is with the 13 bits that a float16 lacks. Its subnormals are as far apart as its least normal numbers, so they
// are moved there and back.
OK_FN F round_at_random(f16, F x, Bits bits) {
  const F size = abs(x), shift = where(size < num(LEAST_NORMAL<f16>), num(LEAST_NORMAL<f16>), num(0));
  return where(x == x, copysign(from_bits((to_bits(size + shift) + (bits >> 19)) & 0xffffe000u) - shift, x), x);
}
#endif

// The master weight, unless the param is not its rounding: then the user has written to the param.
template <class T>
OK_FN F current(F param, F master) {
  const F distance = abs(master - param), unit = binade<T>(master) * num(EPSILON<T>);
  return where(MODE<SEED> == ABSENT ? distance + distance <= unit : distance < unit, master, param);
}

template <class PlainAt>
struct AtOf {
  PlainAt& at;
  u32 offset;  // of the draws, from the step's number and the param's

  template <int slot>
  OK_METHOD F load() const {
    const F value = at.template load<slot>();
    if constexpr (slot == PARAM && MODE<MASTER> != ABSENT) return current<Element<slot>>(value, at.template load<MASTER>());
    if constexpr (slot == GRADIENT && MODE<SCALE> != ABSENT) return value * at.template load<SCALE>();
    return value;
  }

  template <int formula_slot>
  OK_METHOD void store(F value) const {
    constexpr int slot = formula_slot - FORMULA_READS + OK_READS;
    if constexpr (slot == NEW_PARAM && MODE<NEW_MASTER> != ABSENT) store_unless_skipped<NEW_MASTER, MASTER>(value);
    if constexpr (slot == NEW_PARAM && MODE<SEED> != ABSENT) {
      value = round_at_random(Element<slot>{}, value, mix(low_words(at.template counter<NUMBERING>()) + offset));
    }
    // The writes are in the order of the reads, less the gradient. State that the settings leave idle is absent.
    if constexpr (MODE<slot> != ABSENT) store_unless_skipped<slot, slot == NEW_PARAM ? PARAM : slot - NEW_PARAM + 1>(value);
  }

  // A negative scale skips the step, so that the host need not wait to hear of a gradient that overflowed.
  template <int slot, int old_slot>
  OK_METHOD void store_unless_skipped(F value) const {
    if constexpr (MODE<SCALE> != ABSENT) value = where(at.template load<SCALE>() < num(0), at.template load<old_slot>(), value);
    at.template store<slot>(value);
  }

  template <int slot>
  OK_METHOD F look_up(F value) const {
    return value;
  }
};

using At = AtOf<ok::At>;

struct Row {
  ok::Row& row;

  template <int index>
  OK_METHOD F param() const {
    return row.param<index>();
  }

  template <class Body>
  OK_METHOD void map(Body body) const {
    u32 offset = 0;
    if constexpr (MODE<SEED> != ABSENT) offset = mix(mix(row.key<SEED>().low) + row.key<SEED>().high);
    row.map([&](ok::At& plain) {
      At at = {plain, offset};
      body(at);
    });
  }

  // A master weight or a scaled gradient is in no table of 16-bit numbers.
  template <int slot, int count, class Body>
  OK_METHOD void map_with_table(Body body) const {
    map(body);
  }
};

}  // namespace update

OK_KERNEL run(update::Row& row);

OK_KERNEL run(Row& plain) {
  update::Row row = {plain};
  run(row);
}

}  // namespace ok

// An update's generated body is printed as any other kernel's, with these names.
#define Row update::Row
#define At update::At
