# The stable forms of formulas from papers. `opkiln verify` must pass each.
schema_version: 1
package: papers
ops:
  snake:
    params: {a: 0.7}
    formula: x + sin(a * x) ** 2 / a
  learned_snake:
    inputs: [x, {name: a, kind: channel, domain: 1e-3 <= a <= 100}]
    formula: x + sin(a * x) ** 2 / a
  snake_beta:
    inputs:
      - x
      - {name: alpha, kind: channel, domain: -5 <= alpha <= 5}
      - {name: beta, kind: channel, domain: -5 <= beta <= 5}
    formula: x + sin(x * exp(alpha)) ** 2 / (exp(beta) + 1e-9)
  xielu:
    inputs: [x, {name: ap, kind: weight}, {name: an, kind: weight, domain: an <= 10}]
    params: {beta: 0.5, eps: -1e-6}
    formula:
      - e = expm1(minimum(x, eps))
      - where(x > 0, softplus(ap) * x * x + beta * x, beta * e + softplus(an) * (e - x))
  dice:
    inputs: [x, {name: mu, kind: weight}, {name: var, kind: weight, domain: 0 <= var <= 100}, {name: alpha, kind: weight}]
    formula:
      - z = (x - mu) * rsqrt(var + 1e-8)
      - x * (sigmoid(z) + alpha * sigmoid(-z))
  dice_loss:
    inputs: [logits, {name: target, domain: 0 <= target <= 1}]
    loss: true
    formula:
      - p = sigmoid(logits)
      - 1 - (2 * sum(p * target) + 1) / (sum(p) + sum(target) + 1)
  lstm:
    inputs: [i, f, g, o, c]
    outputs: [h, cell]
    formula:
      - cell = sigmoid(f) * c + sigmoid(i) * tanh(g)
      - h = sigmoid(o) * tanh(cell)
  packed_lstm:
    inputs: [gates, c]
    outputs: [h, cell]
    formula:
      - i, f, g, o = split(gates, 4)
      - h, cell = lstm(i, f, g, o, c)
  gru:
    inputs: [r, z, xn, hn, h]
    formula: sigmoid(-z) * tanh(xn + sigmoid(r) * hn) + sigmoid(z) * h
  packed_gru:
    inputs: [x, recurrent, h]
    formula:
      - xr, xz, xn = split(x, 3)
      - hr, hz, hn = split(recurrent, 3)
      - gru(xr + hr, xz + hz, xn, hn, h)
  fake_quant:
    inputs: [x, {name: scale, kind: weight, domain: 1e-6 <= scale <= 100}]
    params: {zero: 3}
    formula:
      - u = x / scale + zero
      - (clip(u + stop_gradient(round(u) - u), -128, 127) - zero) * scale
  lsq:
    inputs: [x, {name: scale, kind: weight, domain: 1e-6 <= scale <= 100}]
    formula: [u = x / scale, "q = clip(round(u), -8, 7)", q * scale]
    backward: {x: "where(-8 <= u <= 7, grad, 0)", scale: "grad * where(-8 <= u <= 7, q - u, q)"}
  row_fake_quant:
    formula:
      - scale = max(abs(x)) / 127
      - u = x / scale
      - clip(u + stop_gradient(round(u) - u), -127, 127) * scale
