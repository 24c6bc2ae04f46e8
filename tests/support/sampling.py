"""Which dtypes and devices the default run gives each op. The other combinations are `slow`.

Compiling is most of a cold run's time. The tests that go over every op all take this one sample, so that they
share their kernels.
"""

import itertools
import zlib

import pytest

from devices import FLOAT_NAMES

DEVICES = ("cpu", "cuda")
ACTIVATIONS = {"relu", "sigmoid", "tanh", "silu", "mish", "softplus", "gelu", "leaky_relu", "elu", "celu"}
ACTIVATIONS |= {"selu", "log_sigmoid", "softsign", "hardswish", "hardsigmoid", "relu6"}
# Each of these gets float32 on one device. First the less common functions, whose maths test_lanes.py checks.
ONCE = {"tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "ceil", "exp2"}
ONCE |= {"log2", "log10", "logaddexp", "xlogy", "lgamma", "digamma", "log_ndtr", "mod", "floor_divide"}
# Then the near copies of other ops, and those that need ten or more kernels and have tests of their own.
ONCE |= {"softmax_backward_from_output", "log_softmax_backward_from_output", "min", "geglu", "Adam"}
ONCE |= {"log_softmax", "logsumexp", "kl_divergence", "rms_norm", "add_rms_norm", "group_norm", "packed_glu"}
ONCE |= {"gated_rms_norm", "linear_log_probs", "linear_cross_entropy"}
RECURRENCES = {"linear_recurrence", "causal_conv", "selective_scan", "mamba2_scan", "gated_delta_rule"}
RECURRENCES |= {"mlstm_scan", "wkv", "rg_lru"}
# Plain arithmetic, or functions that an op with a CUDA sample has too. Both targets get the same kernel text.
CPU_ONLY = {"leaky_relu", "celu", "selu", "log_sigmoid", "softsign", "hardsigmoid", "relu6", "silu", "ndtr"}
CPU_ONLY |= {"add", "sub", "neg", "abs", "minimum", "clip", "sign", "stop_gradient", "mean", "exp", "cos"}
CPU_ONLY |= {"huber_loss", "binary_cross_entropy_with_logits", "SGD"}


def sample(op):
    """Pairs of a dtype and a device. Most ops get float32 on the CPU, and on CUDA a dtype by their name."""
    number = zlib.crc32(op.encode())
    if op in ("relu", "gelu"):
        return set(itertools.product(FLOAT_NAMES, DEVICES))
    if op in ONCE:
        return {("float32", DEVICES[number % 2])}
    if op in CPU_ONLY or op in RECURRENCES:
        return {("float32", "cpu")}
    pairs = {("float32", "cpu"), (FLOAT_NAMES[number % 4], "cuda")}
    if op in ACTIVATIONS or op == "softmax":
        pairs.add((("float16", "bfloat16", "float64")[number % 3], "cpu"))
    return pairs


def slow_unless(is_sampled):
    return [] if is_sampled else [pytest.mark.slow]


def only(quick, values, mark=pytest.mark.slow):
    """`values` for `parametrize`, with the mark on all but the quick ones."""
    assert all(value in values for value in quick)
    return [pytest.param(value, marks=[] if value in quick else [mark]) for value in values]


def each_variant(names, cases):
    """Parametrises `names`, `dtype` and `device`. A case is an op's name, or a tuple that starts with one."""
    rows = []
    for case, dtype, device in itertools.product(cases, FLOAT_NAMES, DEVICES):
        values = case if isinstance(case, tuple) else (case,)
        rows.append(
            pytest.param(*values, dtype, device, marks=slow_unless((dtype, device) in sample(values[0])))
        )
    return pytest.mark.parametrize((*names, "dtype", "device"), rows, indirect=["device"], ids=str)


def each_device(names, cases):
    """The same for a test in float32, where a case is a tuple. The CPU always runs it."""
    rows = []
    for case, device in itertools.product(cases, DEVICES):
        marks = slow_unless(device == "cpu" or ("float32", device) in sample(case[0]))
        rows.append(pytest.param(*case, device, marks=marks, id=f"{case[0]}-{device}"))
    return pytest.mark.parametrize((*names, "device"), rows, indirect=["device"])
