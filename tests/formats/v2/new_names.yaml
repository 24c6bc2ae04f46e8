# new_names/ was made from this by opkiln 0.2.0. It uses the names of the runtime and its headers that
# version 2 of the generator added. Neither changes.
schema_version: 1
package: new_names
ops:
  functions:
    inputs: [x, {name: gain, kind: weight, default: 1}]
    formula:
      - a = tan(x) + 2 * atan(x) + 3 * atan2(x, 2) + 4 * asin(x) + 5 * ceil(x) + 6 * exp2(x) + 7 * log2(x)
      - gain * (a + 8 * log10(x) + 9 * sinh(x) + 10 * asinh(x) + 11 * (x % 0.4) + 12 * (x // 0.4))
  special:
    formula: lgamma(x) + log_ndtr(x)
  spread:
    inputs: [x, {name: weight, kind: weight}]
    formula: x[:2] * weight
  online:
    formula: logsumexp(x) + sum(x - max(x))
  moved:
    inputs: [x, {name: r, kind: row}]
    params: {n: 2}
    formula:
      - a, b = split(x, 2)
      - concat(interleave(a * r, b), x[:n] * sum(b * b) / len(b), position[:1])
  noisy:
    formula: where(rand() < 0.5, 0, x * x)
  typed:
    outputs: [{name: q, dtype: int8}, {name: at, dtype: int64}]
    inputs: [x, {name: start, kind: index}]
    params: {shift: 1}
    formula: [q = 100 * x, at = argmax(x) + start + shift * width]
  grouped:
    inputs: [x, {name: weight, kind: channel}]
    params: {groups: 2}
    groups: groups
    formula: weight * (x - mean(x * x))
  head:
    inputs: [hidden, weight, {name: target, kind: index}]
    loss: {ignore: target < 0}
    formula: -pick(log_softmax(linear(hidden, weight)), target)
optimizers:
  Heavy:
    params: {lr: 0.5, plain: false}
    state: [m]
    update: [m = m if plain else 0.5 * m + grad, p = p - lr * (grad if plain else m)]
