# every_name/ was made from this by opkiln 0.1.0. It uses every name of the runtime and its headers that
# version 1 of the generator can write. Neither changes.
schema_version: 1
package: every_name
ops:
  functions:
    inputs: [x, y]
    params: {power: {default: 1.25, limit: power > 0}}
    formula:
      - a = abs(x - 1) + 2 * sign(x - 1) + 3 * floor(x) + 4 * round(x) + 5 * minimum(x, 1) + 6 * maximum(x, 1)
      - b = 7 * clip(x, 0.5, 1.5) + 8 * sqrt(x) + 9 * rsqrt(x) + 10 * exp(x) + 11 * expm1(x) + 12 * log(x)
      - c = 13 * log1p(x) + 14 * sin(x) + 15 * cos(x) + 16 * erf(x) + 17 * erfc(x) + 18 * tanh(x)
      - d = 19 * sigmoid(x) + 20 * softplus(x) + 21 * ndtr(x) + 22 * x ** power + 23 / x + x * exp(-x)
      - y * where(x < -inf or not x <= inf, inf - inf, a + b + c + d)
  square:
    formula: x * x
    backward: {x: 2 * x * grad}
  energy:
    formula: sum(x * x)
    backward: {x: 2 * x * grad}
  row_loss:
    inputs: [x, {name: target, kind: index}, {name: weight, kind: weight, default: 1}]
    loss: {ignore: target < 0}
    dtype_argument: true
    axis: last
    formula:
      - e = exp(x - stop_gradient(max(x)))
      - picked = pick(square(x), target)
      - picked * picked + sqrt(energy(x)) + max(x) * min(x) + sum(position * weight * e / sum(e)) / width
  pair:
    inputs: [x, {name: slope, kind: channel}, {name: unused, kind: index}]
    outputs: [scaled, total]
    formula:
      - scaled = slope * x * x
      - total = sum(x * x * x) + where(unused > 0, 0, where(unused > 0, pick(x, unused), 0))
  shifted:
    inputs: [x, {name: y, broadcast: false}]
    params: {curve: {default: exp, choices: [exp, sin]}, twice: false}
    formula: x + (2 if twice else 1) * (exp(y) if curve == "exp" else sin(y))
  peak:
    axis: any
    formula: max(x * x)
  cut:
    formula: stop_gradient(2 * x)
optimizers:
  Scalars:
    params: {lr: {default: 0.75, limit: lr >= 0}, beta1: 0.5, beta2: 1.25, ascend: false}
    state: [m]
    update:
      - x = lr * step
      - a = abs(x - 1) + 2 * sign(x - 1) + 3 * floor(x) + 4 * round(x) + 5 * minimum(x, 1) + 6 * maximum(x, 1)
      - b = 7 * clip(x, 0.5, 1.5) + 8 * sqrt(x) + 9 * rsqrt(x) + 10 * exp(x) + 11 * expm1(x) + 12 * log(x)
      - c = 13 * log1p(x) + 14 * sin(x) + 15 * cos(x) + 16 * erf(x) + 17 * erfc(x) + 18 * tanh(x)
      - d = 19 * sigmoid(x) + 20 * softplus(x) + 21 * ndtr(x) + 22 * x ** beta2 + 23 / x + x * exp(-x)
      - rate = where(x < -inf or not x <= inf, inf - inf, stop_gradient(a + b + c + d))
      - m = beta1 * m + grad
      - p = p + (rate if ascend else -rate) * m
