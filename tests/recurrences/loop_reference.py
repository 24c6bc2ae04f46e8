"""An op with named axes, as a plain loop in PyTorch's float64. It shares nothing with the generator."""

import torch
import torch.nn.functional as F


def _tensor(value):
    return value if isinstance(value, torch.Tensor) else torch.tensor(float(value), dtype=torch.float64)


def _on_numbers_too(function):
    return lambda *arguments: function(*map(_tensor, arguments))


def _functions(width, more):
    def full(v):
        return v if v.shape[-1] != 1 else v.expand(*v.shape[:-1], width)

    def concat(*parts):
        lead = torch.broadcast_shapes(*(_tensor(part).shape[:-1] for part in parts))
        return torch.cat([_tensor(part).expand(*lead, [1, *_tensor(part).shape][-1]) for part in parts], -1)

    names = ["exp", "expm1", "log", "sqrt", "rsqrt", "sigmoid", "tanh", "abs", "sin", "cos", "floor"]
    return {
        **{name: _on_numbers_too(getattr(torch, name)) for name in [*names, "maximum", "minimum"]},
        "stop_gradient": torch.detach,
        "silu": F.silu,
        "softplus": lambda x: torch.logaddexp(_tensor(x), _tensor(0)),
        "log_sigmoid": F.logsigmoid,
        "where": lambda c, a, b: torch.where(_tensor(c) != 0, _tensor(a), _tensor(b)),
        "sum": lambda v: full(v).sum(-1, keepdim=True),
        "mean": lambda v: v.mean(-1, keepdim=True),
        "max": lambda v: v.amax(-1, keepdim=True),
        "concat": concat,
        "width": width,
        "position": torch.arange(width, dtype=torch.float64),
        **more,
    }


def _name(entry):
    return entry if isinstance(entry, str) else entry["name"]


def loop(op, arrays, states=(), *, reverse=False, **more):
    """The results and the last states of a schema's entry with `axes`. `more` has params and functions."""
    axes = {name: text.split() for name, text in op["axes"].items()}
    row, results = op.get("row", ""), [*map(_name, op.get("outputs", ["result"]))]
    order = [*{axis: None for own in axes.values() for axis in own if axis != row}, row]
    entries = [*op["inputs"], *op.get("state", [])]
    given = [
        *arrays,
        *[None] * (len(op["inputs"]) - len(arrays)),
        *(states or [None] * len(op.get("state", []))),
    ]
    values = {}
    for entry, value in zip(entries, given, strict=True):
        own = axes[_name(entry)]
        value = _tensor(
            (0 if isinstance(entry, str) else entry.get("default", 0)) if value is None else value
        )
        value = value[(None,) * (len(own) - value.ndim)] if value.ndim < len(own) else value
        batch = value.ndim - len(own)
        value = value.permute([*range(batch), *(batch + own.index(axis) for axis in order if axis in own)])
        values[_name(entry)] = value[(..., *(slice(None) if axis in own else None for axis in order))]
    shape = torch.broadcast_shapes(*(value.shape for value in values.values()))
    for name, value in values.items():
        values[name] = value.expand(*value.shape[:-1], shape[-1]) if row in axes[name] else value

    def packed(name, value):
        batch, own = len(shape) - len(order), axes[name]
        sizes = [size if axis in own else 1 for axis, size in zip(order, shape[batch:], strict=True)]
        value = _tensor(value).expand([*shape[:batch], *sizes])
        value, kept = (
            value[(..., *(slice(None) if a in own else 0 for a in order))],
            [a for a in order if a in own],
        )
        return value.permute([*range(batch), *(batch + kept.index(axis) for axis in own)])

    def step(scope):
        for line in [op["formula"]] if isinstance(op["formula"], str) else op["formula"]:
            target, _, expression = line.partition(" = ") if " = " in line else ("result", "", line)
            scope[target] = value = eval(
                expression.replace("[", "[..., "), _functions(shape[-1], more), scope
            )
        return [scope.get(name, value) for name in results]

    if "state" not in op:
        return [*map(packed, results, step(values))], []
    time, steps = order.index("time") - len(order), []
    carried = {name: values.pop(name) for name in map(_name, op["state"])}
    for index in range(shape[time])[:: -1 if reverse else 1]:
        scope = {
            name: v.narrow(time, min(index, v.shape[time] - 1), 1) for name, v in values.items()
        } | carried
        steps.append([_tensor(y) + torch.zeros([1] * len(shape)).double() for y in step(scope)])
        carried = {name: _tensor(scope[name]) for name in carried}
    each = zip(*steps[:: -1 if reverse else 1], strict=True)
    joined = [torch.cat(torch.broadcast_tensors(*parts), time) for parts in each]
    return [*map(packed, results, joined)], [packed(*pair) for pair in carried.items()]
