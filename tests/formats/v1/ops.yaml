# frozen_v1/ was made from this by version 1 of the generator. It stands for the packages that users have
# checked in: once that version is released, neither changes.
schema_version: 1
package: frozen_v1
ops:
  through:
    formula: round(x)
    backward: {x: grad * x}
  scaled:
    inputs: [x, {name: weight, kind: weight, default: 1}]
    params:
      scale: {default: 2, limit: scale > 0}
      rounded: false
    formula: scale * weight * (through(x) if rounded else x) ** 2
  shares:
    outputs: [share, total]
    formula:
      - total = sum(x)
      - share = x / total
  gated:
    inputs: [gate, {name: up, broadcast: false}]
    formula: silu(gate) * up
  softened:
    formula: softmax(x)
  picked_loss:
    inputs: [x, {name: target, kind: index}]
    loss: {ignore: target < 0}
    formula: pick(x, target) ** 2 + sum(position * x) / width
optimizers:
  Decay:
    params: {lr: {limit: lr >= 0}}
    state: [total]
    update:
      - total = total + grad
      - p = p - lr / sqrt(step) * total
