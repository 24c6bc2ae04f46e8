schema_version: 1
package: recurrent
ops:
  min_gru:
    inputs: [z, candidate]
    state: [h]
    formula:
      - h = h + sigmoid(z) * (candidate - h)
      - h
  mlstm:  # three states with three sets of axes, and a result that lacks one
    inputs: [q, k, v, i, f]
    axes:
      q: time head key
      k: time head key
      v: time head value
      i: time head
      f: time head
      c: head key value
      n: head key
      m: head
      y: time head value
      peak: time head
    row: key
    state: [c, n, {name: m, default: -1}]
    outputs: [y, peak]
    formula:
      - decay = log_sigmoid(f) + m
      - m = maximum(decay, i)
      - c = exp(decay - m) * c + exp(i - m) * v * k
      - n = exp(decay - m) * n + exp(i - m) * k
      - y = sum(c * q) / maximum(abs(sum(n * q)), exp(-m))
      - peak = m
  every_state:  # whole rows come and go at each step, and one is broadcast
    inputs: [x, a, b]
    axes: {x: time channel n, a: time channel n, b: n, h: n channel, result: time channel n}
    row: n
    state: [h]
    formula:
      - h = sigmoid(a) * h / (1 + max(abs(h))) + x * b * position
      - h
  spike:
    formula: x > 0
    backward: {x: grad / (1 + x * x)}
  neuron:
    inputs: [current]
    params: {leak: 0.5}
    state: [v]
    formula:
      - v = leak * v + current
      - fired = spike(v - 1)
      - v = v - fired
      - fired
  masked_log:
    inputs: [x, a, skip]
    axes: {x: time channel, a: channel, skip: time, h: channel, result: time channel}
    state: [h]
    formula: h = h + where(skip, 0, x * log(a))
  noisy_sum:
    state: [total]
    formula: total = total + dropout(x, 0.5)
  lookup:
    inputs: [x, {name: at, kind: index}]
    axes: {x: time n, at: time, total: n, result: time}
    row: n
    state: [total]
    formula:
      - total = total + x
      - pick(total, at)
  shrinking:
    inputs: [x]
    axes: {x: time n, h: n, result: time}
    row: n
    state: [h]
    formula:
      - h = x[1:] + sum(h)
      - sum(h)
  scores:  # no state
    inputs: [q, k, bias]
    axes: {q: query d, k: d key, bias: key query, result: query key}
    row: d
    formula: tanh(sum(q * k) + bias)
  outer:
    inputs: [a, b]
    axes: {a: i, b: j, result: j i}
    formula: a + b
  with_norm:  # results with different axes
    inputs: [k, v]
    axes: {k: key, v: value, y: key value, norm: ""}
    row: key
    outputs: [y, norm]
    formula:
      - norm = sqrt(sum(k * k))
      - y = k / norm * v
