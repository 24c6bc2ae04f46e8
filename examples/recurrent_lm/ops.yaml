schema_version: 1
package: recurrent_lm
ops:
  mixer:
    doc: A gated delta rule. Each head has a memory that maps keys to values, which a step fades, corrects and reads.
    inputs: [q, k, v, keep, write, gate]
    params: {eps: 1.0e-6}
    axes:
      q: time head key
      k: time head key
      v: time head value
      keep: time head
      write: time head
      gate: time head value
      memory: head key value
      result: time head value
    row: key
    state: [memory]
    formula:
      - q = q * rsqrt(sum(q * q) + eps)
      - k = k * rsqrt(sum(k * k) + eps)
      - memory = memory * sigmoid(keep)
      - memory = memory + k * (sigmoid(write) * (v - sum(memory * k)))
      - sum(memory * q) * silu(gate)
