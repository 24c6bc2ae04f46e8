schema_version: 1
package: paper_ops
doc: Ops from recent papers, each one fused kernel.
ops:
  dyt:
    doc: Dynamic Tanh, an elementwise stand-in for a normalisation layer.
    inputs:
      - x
      - {name: alpha, kind: weight}
      - {name: weight, kind: weight, default: 1}
      - {name: bias, kind: weight, default: 0}
    formula: weight * tanh(alpha * x) + bias

  xielu:
    doc: xIELU, quadratic above 0 and exponential below. Its two alphas are learned, and kept positive.
    inputs:
      - x
      - {name: alpha_p, kind: weight}
      - {name: alpha_n, kind: weight}
    params: {beta: 0.5}
    formula: where(x > 0, alpha_p * x ** 2, alpha_n * (expm1(x) - x)) + beta * x

  ssmax:
    doc: Scalable-Softmax, whose distribution does not flatten as the row grows. s is learned.
    inputs:
      - x
      - {name: s, kind: weight}
    formula: softmax(s * log(width) * x)
