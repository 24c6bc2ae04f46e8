"""What the recurrences and convolutions of `transformers` compute, as calls of the built-in ops.

An example gives small values for a function's arguments, by the function's names for them. recurrences.py
compares the function with its adapter on those. The adapter takes the ops, where each packed sequence starts,
and then those arguments, in the example's order.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .forms import Ops, Unfit
from .functions import Function
from .probing import sample


class Mixer(NamedTuple):
    name: str  # a pattern for that of the function, or of the class whose `forward` it is
    op_name: str
    adapter: Function
    example: Callable[[Any], dict[str, Any]]  # given the module, if the function is a `forward`
    state: Callable[[dict[str, Any]], Tensor] | None = None  # finds one that a call leaves in its arguments
    kinks: tuple[str, ...] = ()  # the functions that are not smooth, and that the original may use


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Unfit(reason)


def _saved(state: Tensor | None) -> Any:
    """A first state. The backward reads it, and by then a cache may have overwritten it."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def _leaf(*shape: int, change: Callable[[Tensor], Tensor] = torch.positive) -> Tensor:
    return change(sample(*shape)).requires_grad_()


def _negative(x: Tensor) -> Tensor:
    return -x.abs() / 4


# The examples' sizes. A kernel is compiled for the length of a state's row: TAPS or STATE.
BATCH, TIME, GROUPS, HEADS, WIDTH, TAPS, STATE = 2, 11, 2, 4, 6, 4, 8


def _activation(name: str | None) -> str:
    _require(name in (None, "silu", "swish"), f"its activation is {name}")
    return "none" if name is None else "silu"


def _convolution(
    ops: Ops, starts: Any, x: Tensor, weight: Tensor, bias: Any, activation: Any, dilation: Any
) -> Any:
    _require(dilation in (None, 1), "it is dilated")
    if starts is not None:  # a cache puts the latest inputs in front
        starts = F.pad(starts, (x.shape[-1] - starts.shape[-1], 0))
    return ops["causal_conv"](x.mT, weight, bias, starts, activation=_activation(activation)).mT


def _convolution_example(_: None) -> dict[str, Any]:
    x, weight, bias = _leaf(BATCH, TIME, WIDTH).mT, _leaf(WIDTH, TAPS), _leaf(WIDTH)
    return {"hidden_states": x, "weight": weight, "bias": bias, "activation": "silu", "dilation": 1}


def _convolution_step(
    ops: Ops, starts: Any, x: Tensor, state: Tensor, weight: Tensor, bias: Any, name: Any
) -> Any:
    _require(state.shape[-1] == weight.shape[-1], "its state is not as long as its kernel")
    options = {"activation": _activation(name), "state": _saved(state), "return_state": True}
    y, last = ops["causal_conv"](x.mT, weight, bias, starts, **options)
    state.copy_(last)
    return y.mT


def _convolution_step_example(_: None) -> dict[str, Any]:
    return {
        "hidden_states": sample(BATCH, WIDTH, 1),
        "conv_state": sample(BATCH, WIDTH, TAPS),
        "weight": sample(WIDTH, TAPS),
        "bias": sample(WIDTH),
        "activation": "silu",
    }


def _mamba(
    ops: Ops,
    starts: Any,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *others: Any,
    state: Any = None,
) -> Any:
    D, gate, dt_bias, has_softplus, returns_state = others
    _require(has_softplus and B.ndim == C.ndim == 3, "it has no softplus, or groups")
    operands = x.mT, dt.mT, A, B.mT, C.mT, D, dt_bias, starts
    y, last = ops["selective_scan"](*operands, dt_softplus=True, state=_saved(state), return_state=True)
    y = (y if gate is None else ops["swiglu"](gate.mT, y)).mT
    return (y, last) if returns_state else y


def _mamba_example(_: None, time: tuple[int, ...] = (TIME,)) -> dict[str, Any]:
    return {
        "hidden_states": _leaf(BATCH, WIDTH, *time),
        "dt": _leaf(BATCH, WIDTH, *time),
        "A": _leaf(WIDTH, STATE, change=_negative),
        "B": _leaf(BATCH, STATE, *time),
        "C": _leaf(BATCH, STATE, *time),
        "D": _leaf(WIDTH),
        "z": _leaf(BATCH, WIDTH, *time),
    } | (
        {"delta_bias": _leaf(WIDTH), "delta_softplus": True, "return_last_state": True}
        if time
        else {"dt_bias": _leaf(WIDTH), "dt_softplus": True, "state": sample(BATCH, WIDTH, STATE)}
    )


def _mamba_step(
    ops: Ops, starts: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *others: Any
) -> Any:
    D, gate, dt_bias, has_softplus, state = others
    x, dt, B, C, gate = (None if part is None else part.unsqueeze(-1) for part in (x, dt, B, C, gate))  # type: ignore[assignment]
    y, last = _mamba(ops, starts, x, dt, A, B, C, D, gate, dt_bias, has_softplus, True, state=state)
    state.copy_(last)
    return y.squeeze(-1)


def _by_group(x: Tensor, groups: int) -> Tensor:
    """(batch, time, head, ...) as (batch, group, time, head in its group, ...), so that groups broadcast."""
    return torch.unflatten(x, 2, (groups, -1)).transpose(1, 2)


def _grouped_scan(op: Function, groups: int, *operands: Any, starts: Any, state: Any, **params: Any) -> Any:
    starts = None if starts is None else starts[:, None]
    state = None if state is None else _saved(state).unflatten(1, (groups, -1))
    y, last = op(*operands, starts, state=state, return_state=True, **params)
    return y.transpose(1, 2).flatten(2, 3).contiguous(), last.flatten(1, 2).contiguous()


def _mamba2(
    ops: Ops, starts: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *others: Any
) -> Any:
    D, dt_bias, has_softplus, state, limits, returns_state = others
    _require(D is None or D.ndim == 1, "its D differs within a head")
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = F.softplus(dt) if has_softplus else dt
    groups = B.shape[2]
    x, dt, B, C = (_by_group(part, groups) for part in (x, dt.clamp(*limits), B, C))
    A, D = A.reshape(groups, -1), None if D is None else D.reshape(groups, -1)
    y, last = _grouped_scan(ops["mamba2_scan"], groups, x, dt, A, B, C, D, starts=starts, state=state)
    return (y, last) if returns_state else y


def _mamba2_example(_: None) -> dict[str, Any]:
    return {
        "hidden_states": _leaf(BATCH, TIME, HEADS, WIDTH),
        "dt": _leaf(BATCH, TIME, HEADS),
        "A": _leaf(HEADS, change=_negative),
        "B": _leaf(BATCH, TIME, GROUPS, STATE),
        "C": _leaf(BATCH, TIME, GROUPS, STATE),
        "D": _leaf(HEADS),
        "dt_bias": _leaf(HEADS),
        "dt_softplus": True,
        "initial_states": _leaf(BATCH, HEADS, WIDTH, STATE),
        "dt_limit": (0.3, 1.5),
        "return_final_states": True,
    }


def _mamba2_step(
    ops: Ops, starts: Any, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *others: Any
) -> Any:
    D, dt_bias, has_softplus, state, gate = others
    _require(gate is None and D is not None and dt_bias is not None, "it has a gate, or no D or dt_bias")
    is_by_head = A.stride()[1:] == (0, 0) and dt.stride(-1) == D.stride(-1) == dt_bias.stride(-1) == 0
    _require(is_by_head, "its dt, A or D may differ within a head")
    operands = x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], D[:, 0], dt_bias[:, 0]
    y, last = _mamba2(ops, starts, *operands, has_softplus, state, (-math.inf, math.inf), True)
    state.copy_(last)
    return y[:, 0]


def _mamba2_step_example(_: None) -> dict[str, Any]:
    return {
        "hidden_states": sample(BATCH, HEADS, WIDTH),
        "dt": sample(BATCH, HEADS, 1).expand(-1, -1, WIDTH),
        "A": _negative(sample(HEADS, 1, 1)).expand(-1, WIDTH, STATE),
        "B": sample(BATCH, GROUPS, STATE),
        "C": sample(BATCH, GROUPS, STATE),
        "D": sample(HEADS, 1).expand(-1, WIDTH),
        "dt_bias": sample(HEADS, 1).expand(-1, WIDTH),
        "dt_softplus": True,
        "state": sample(BATCH, HEADS, WIDTH, STATE),
        "z": None,
    }


def _delta_rule(
    ops: Ops, starts: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *others: Any
) -> Any:
    state, returns_state, normalizes = others
    _require(normalizes, "it does not normalise q and k")
    groups, scale = k.shape[2], k.shape[-1] ** -0.5
    operands = [_by_group(part, groups) for part in (q, k, v, g if g.ndim == 4 else g[..., None], beta)]
    op = ops["gated_delta_rule"]
    y, last = _grouped_scan(op, groups, *operands, starts=starts, state=state, scale=scale, normalize=True)
    return y.to(q.dtype), last if returns_state else None


def _delta_example(groups: int, *decays: int) -> dict[str, Any]:
    """Some queries are so short that the eps of their norm counts."""
    lengths = torch.logspace(-4, 0, TIME)[:, None, None]
    return {
        "query": _leaf(BATCH, TIME, groups, STATE, change=lambda x: x * lengths),
        "key": _leaf(BATCH, TIME, groups, STATE),
        "value": _leaf(BATCH, TIME, HEADS, WIDTH),
        "g": _leaf(BATCH, TIME, HEADS, *decays, change=_negative),
        "beta": _leaf(BATCH, TIME, HEADS, change=torch.sigmoid),
        "initial_state": _leaf(BATCH, HEADS, STATE, WIDTH),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }


def _rwkv(
    ops: Ops, starts: Any, decay: Tensor, bonus: Tensor, k: Tensor, v: Tensor, state: Any, returns: Any
) -> Any:
    first = None if state is None else tuple(map(_saved, state))
    y, last = ops["wkv"](k, v, -decay.float().exp(), bonus, starts, state=first, return_state=True)
    return y.to(k.dtype), list(last) if returns or state is not None else None


def _rwkv_example(_: None) -> dict[str, Any]:
    return {
        "time_decay": _leaf(WIDTH),
        "time_first": _leaf(WIDTH),
        "key": _leaf(BATCH, TIME, WIDTH),
        "value": _leaf(BATCH, TIME, WIDTH),
        "state": [_leaf(BATCH, WIDTH), _leaf(BATCH, WIDTH, change=torch.exp), _leaf(BATCH, WIDTH)],
        "return_state": True,
    }


def _rg_lru(ops: Ops, starts: Any, module: Any, x: Tensor, positions: Tensor) -> Any:
    def gate(weight: Tensor, bias: Tensor) -> Tensor:
        """Each head's channels have a matrix of their own."""
        heads = x.reshape(-1, *bias.shape).transpose(0, 1)
        return (heads @ weight + bias[:, None]).transpose(0, 1).reshape(x.shape)

    input_gate = gate(module.input_gate_weight, module.input_gate_bias)
    recurrence_gate = gate(module.recurrent_gate_weight, module.recurrent_gate_bias)
    operands = x, input_gate, recurrence_gate, 8 * F.softplus(module.recurrent_param.float()), positions == 0
    y, module.recurrent_states = ops["rg_lru"](*operands, state=module.recurrent_states, return_state=True)
    return y


def _rg_lru_example(module: Module) -> dict[str, Any]:
    small: Any = object.__new__(type(module))
    Module.__init__(small)
    small.num_attention_heads, small.block_width = HEADS, WIDTH
    for name, param in module.named_parameters():
        shape = {1: (HEADS * WIDTH,), 2: (HEADS, WIDTH), 3: (HEADS, WIDTH, WIDTH)}[param.ndim]
        small.register_parameter(name, torch.nn.Parameter(sample(*shape) / 2))
    small.recurrent_states = sample(BATCH, HEADS * WIDTH)
    positions = torch.arange(1, TIME + 1)[None] % 7
    return {"self": small, "activations": _leaf(BATCH, TIME, HEADS * WIDTH), "position_ids": positions}


def _mlstm(ops: Ops, starts: Any, module: Any, *others: Any) -> Any:
    *operands, c, n, m, returns_state, mode = others
    config = module.config
    _require(
        mode is None and config.inference_state_dtype == "float32", "it is given a mode, or rounds its state"
    )
    _require((c is None) == (n is None) == (m is None), "it is given a part of a state")
    first = None if c is None else (_saved(c), _saved(n), _saved(m).squeeze(-1))
    operands = [operand.transpose(1, 2) for operand in operands]
    params = {"scale": operands[0].shape[-1] ** -0.5, "eps": config.eps}
    y, (c, n, m) = ops["mlstm_scan"](*operands, starts, **params, state=first, return_state=True)
    if "inference" in config.mode or (config.return_last_states if returns_state is None else returns_state):
        return y.transpose(1, 2), (c, n, m.unsqueeze(-1))
    return y.transpose(1, 2)


def _mlstm_example(module: Any) -> dict[str, Any]:
    steps = BATCH, HEADS, module.config.chunk_size  # training takes only whole chunks
    return {
        "self": module,
        "query": _leaf(*steps, STATE, change=torch.abs),  # so that the denominator does not cancel
        "key": _leaf(*steps, STATE, change=torch.abs),
        "value": _leaf(*steps, WIDTH),
        "igate": _leaf(*steps),
        "fgate": _leaf(*steps),
        "c_initial": _leaf(BATCH, HEADS, STATE, WIDTH),
        "n_initial": _leaf(BATCH, HEADS, STATE, change=torch.abs),
        "m_initial": _leaf(BATCH, HEADS, 1),
        "return_last_states": None,
        "mode": None,
    }


FUNCTIONS = [
    Mixer("causal_conv1d_fn", "causal_conv", _convolution, _convolution_example),
    Mixer(
        "causal_conv1d_update",
        "causal_conv",
        _convolution_step,
        _convolution_step_example,
        lambda a: a["conv_state"],
    ),
    Mixer("mamba_selective_scan", "selective_scan", _mamba, _mamba_example),
    Mixer(
        "mamba_selective_state_update",
        "selective_scan",
        _mamba_step,
        lambda _: _mamba_example(_, ()),
        lambda a: a["state"],
    ),
    Mixer("mamba2_chunk_scan", "mamba2_scan", _mamba2, _mamba2_example, kinks=("clamp",)),
    Mixer(
        "mamba2_selective_state_update",
        "mamba2_scan",
        _mamba2_step,
        _mamba2_step_example,
        lambda a: a["state"],
    ),
    Mixer(".*_gated_delta_rule", "gated_delta_rule", _delta_rule, lambda _: _delta_example(GROUPS)),
    Mixer(".*_kimi_delta_attention", "gated_delta_rule", _delta_rule, lambda _: _delta_example(HEADS, STATE)),
    Mixer("rwkv_linear_attention_cpu", "wkv", _rwkv, _rwkv_example, kinks=("maximum",)),
]
FORWARDS = [
    Mixer(".*Rglru", "rg_lru", _rg_lru, _rg_lru_example, lambda a: a["self"].recurrent_states),
    Mixer("xLSTMBackend", "mlstm_scan", _mlstm, _mlstm_example, kinks=("max", "maximum", "abs", "where")),
]
