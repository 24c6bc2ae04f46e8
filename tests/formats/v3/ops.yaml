schema_version: 1
package: frozen_v3
ops:
  decayed:
    inputs: [x, decay]
    axes: {x: time channel, decay: channel n, h: channel n, result: time channel}
    row: n
    state: [{name: h, default: 1}]
    formula:
      - h = decay * h + x
      - sum(h)
  chosen:
    inputs: [x, {name: places, kind: indices}]
    params: {scale: 2}
    formula: scale * gather(x, places) + var(x)
