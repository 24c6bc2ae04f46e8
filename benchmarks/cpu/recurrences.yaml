schema_version: 1
package: recurrent
ops:
  mamba:
    inputs: [x, dt, A, B, C]
    axes: {x: time channel, dt: time channel, A: channel n, B: time n, C: time n, h: channel n, result: time channel}
    row: n
    state: [h]
    formula:
      - h = exp(dt * A) * h + dt * x * B
      - sum(h * C)
  gated_delta:
    inputs: [q, k, v, g, beta]
    axes:
      q: time head key
      k: time head key
      v: time head value
      g: time head
      beta: time head
      s: head key value
      result: time head value
    row: key
    state: [s]
    formula:
      - s = s * exp(g)
      - s = s + k * (beta * (v - sum(s * k)))
      - sum(s * q) / sqrt(width)
  mamba2:
    inputs: [x, dt, A, B, C]
    axes:
      x: time head channel
      dt: time head
      A: head
      B: time n
      C: time n
      h: head channel n
      result: time head channel
    row: n
    state: [h]
    formula:
      - h = exp(dt * A) * h + dt * x * B
      - sum(h * C)
  rwkv7:
    inputs: [r, w, k, v, a, b]
    axes:
      r: time head key
      w: time head key
      k: time head key
      v: time head value
      a: time head key
      b: time head key
      s: head key value
      result: time head value
    row: key
    state: [s]
    formula:
      - s = s * exp(w) + sum(s * a) * b + v * k
      - sum(s * r)
  min_gru:
    inputs: [z, candidate]
    axes: {z: time channel, candidate: time channel, h: channel, result: time channel}
    state: [h]
    formula:
      - h = h + sigmoid(z) * (candidate - h)
      - h
  short_filter:
    inputs: [x, weight]
    axes: {x: time channel, weight: channel tap, window: channel tap, result: time channel}
    row: tap
    state: [window]
    formula:
      - window = concat(window[1:], x)
      - silu(sum(window * weight))
