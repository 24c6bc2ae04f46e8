"""Swaps a recurrence or a causal convolution, if it computes what its adapter in mixers.py does."""

import dis
import inspect
import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Conv1d, Module, RNNBase, RNNCellBase

from ..torch.private import forward_mode_is_active, functorch_is_active
from .forms import (
    NOT_PLAIN,
    OTHER_DTYPES,
    Form,
    Ops,
    UnaryForm,
    Unfit,
    Unrecognised,
    form_of,
    is_autocast,
    is_plain_float,
    require_own_forward,
    thread,
)
from .functions import Function, Redirected, Swap, stand_in
from .mixers import FORWARDS, FUNCTIONS, Mixer
from .probing import AllBut, AllowOnly, probing, tensors_in

# Equal values on an example would hide one of these, such as a clamp at 1000.
_KINKS = {
    "clamp",
    "clip",
    "clamp_min",
    "clamp_max",
    "max",
    "min",
    "maximum",
    "minimum",
    "abs",
    "relu",
    "where",
}
_KINKS |= {"hardtanh", "nan_to_num", "round", "dropout", "detach"}
_TUNING = {"chunk_size": 4, "use_mambapy": False, "use_associative_scan": False}  # no result depends on these
# Mamba's kernels for a whole layer. Where none is installed such a function returns None, and the layer then
# calls its parts. But first it refuses packed sequences.
_WHOLE_LAYER = "mamba_inner_fn|mamba2_split_conv1d_scan_combined"
# These only decide what is worth reporting.
_OTHER_FUNCTIONS = "(conv1d_fn|_scan|_delta_rule)$"
_OTHER_CLASSES = "(Mamba.*Mixer|DeltaNet|(Lightning|Linear|Delta)Attention)$"
_PACKING = "seq_idx", "cu_seqlens"


@dataclass(frozen=True, eq=False)
class _Recurrence:
    mixer: Mixer
    ops: Ops
    positional: tuple[str, ...]  # the original's parameters
    defaults: dict[str, Any]
    taken: tuple[str, ...]  # those that the adapter takes
    own_devices: Container[str]  # the types of device on which the family's own kernel would run

    def run(self, *args: Any, **keywords: Any) -> Any:
        given = self.defaults | dict(zip(self.positional, args, strict=False)) | keywords
        operands = [given.get(name) for name in self.taken]
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        starts, is_told = _starts(), any(given.get(name) is not None for name in _PACKING)
        original_mixes = starts is not None and not is_told  # it would run packed sequences as one
        try:
            if tensors[0].device.type in self.own_devices and not original_mixes:
                raise Unfit("its own kernel is installed")
            if is_told and starts is None:
                raise Unfit("its module was not given seq_idx or cu_seq_lens_q by name")
            _require_plain([tensor for tensor in tensors if tensor.is_floating_point()])
            return self.mixer.adapter(self.ops, starts, *operands)
        except (Unfit, ValueError) as error:  # an op refuses a state that is too large
            if original_mixes:
                raise ValueError(f"patch: cannot keep packed sequences apart, since {error}") from error
            raise Unfit(error.args[0]) from error


def _require_plain(tensors: list[Tensor]) -> None:
    if functorch_is_active() or forward_mode_is_active():
        raise Unfit("a recurrence has no derivatives under torch.func or in forward mode")
    if not all(is_plain_float(tensor) for tensor in tensors):
        raise Unfit(f"an input is {NOT_PLAIN}")
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        raise Unfit(OTHER_DTYPES)


def _starts() -> Tensor | None:
    """(batch, time): whether each token follows one of another sequence, if the module was told so."""
    _, args, keywords = thread.call
    if (numbers := keywords.get("seq_idx")) is None:
        if (bounds := keywords.get("cu_seq_lens_q")) is None:
            return None
        batch, time = (args[0] if args else keywords["hidden_states"]).shape[:2]
        tokens = torch.arange(batch * time, device=bounds.device).view(batch, time)
        numbers = torch.bucketize(tokens, bounds, right=True)
    return F.pad(numbers.diff() != 0, (1, 0))


def recognise_function(name: str, function: Function, ops: Ops) -> Swap | None:
    mixer = next((mixer for mixer in FUNCTIONS if re.fullmatch(mixer.name, name)), None)
    if mixer is None and not re.fullmatch(_WHOLE_LAYER, name):
        if re.search(_OTHER_FUNCTIONS, name):
            raise Unrecognised(f"no op computes {name}")
        return None
    own_devices: Container[str] = ()
    if function.__globals__.get("__name__") == "transformers.integrations.hub_kernels":
        wrapper = inspect.getclosurevars(function).nonlocals  # it chooses between a kernel and plain PyTorch
        function = wrapper.get("torch_function", function)
        if wrapper.get("implementation", function) is not function:
            own_devices = wrapper.get("supported_devices") or ("cuda",)
    if mixer is not None:
        return _probe(name, function, mixer, ops, None, own_devices)
    returns_none = _instructions(function) == _instructions(lambda: None)
    return Swap("", lambda *args, **keywords: None) if returns_none and not own_devices else None


def _instructions(function: Function) -> list[tuple[str, object]]:
    return [(instruction.opname, instruction.argval) for instruction in dis.get_instructions(function)]


def _probe(
    name: str, stock: Function, mixer: Mixer, ops: Ops, module: Any, own_devices: Container[str]
) -> Swap:
    """Compares the results and their gradients on the mixer's example. It compiles the op for the CPU."""
    parameters = {n: p for n, p in inspect.signature(stock).parameters.items() if p.kind is not p.VAR_KEYWORD}
    with probing():
        taken = tuple(mixer.example(module))
    if unknown := parameters.keys() - {*taken, *_TUNING, *_PACKING}:
        raise Unrecognised(f"{name} takes {', '.join(sorted(unknown))}, which {mixer.op_name} does not")

    def original(given: dict[str, Any]) -> Any:
        with AllowOnly(AllBut(_KINKS - set(mixer.kinks))):
            return stock(**{key: value for key, value in (given | _TUNING).items() if key in parameters})

    ours = _outcome(mixer, module, lambda given: mixer.adapter(ops, None, *given.values()))
    theirs = _outcome(mixer, module, original)
    if len(ours) != len(theirs) or not all(map(_agree, ours, theirs)):
        raise Unrecognised(f"{name} does not compute what {mixer.op_name} does")
    defaults = {key: p.default for key, p in parameters.items() if p.default is not p.empty}
    return Swap(
        mixer.op_name, _Recurrence(mixer, ops, tuple(parameters), defaults, taken, own_devices).run, True
    )


def _outcome(mixer: Mixer, module: Any, call: Function) -> list[Tensor]:
    """The results of a call on the example, which each probe draws alike, and then their gradients."""
    with probing():
        given = mixer.example(module)
        params = given["self"].parameters() if module else ()
        inputs = [tensor for tensor in (*tensors_in(given), *params) if tensor.requires_grad]
        is_step = mixer.state is not None and module is None  # it overwrites its state, so it is not trained
        with torch.set_grad_enabled(not is_step):
            results = tensors_in((call(given), mixer.state(given) if mixer.state else None))
        if is_step:
            return results
        return [*results, *torch.autograd.grad(results, inputs, [torch.randn(y.shape) for y in results])]


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= 1e-4 * theirs.norm())


@dataclass(frozen=True, eq=False)
class Convolution(UnaryForm):
    """A depthwise `nn.Conv1d` that is padded so that its first results are causal."""

    def run(self, module: Any, x: Tensor) -> Tensor:
        if not _is_causal(module) or x.ndim != 3 or x.shape[1] != module.groups:
            raise Unfit("its settings or its input make it another convolution")
        _require_plain([x, module.weight])
        dtype = torch.get_autocast_dtype(x.device.type) if is_autocast(x) else module.weight.dtype
        if x.dtype != dtype:
            raise Unfit(OTHER_DTYPES)
        return self.op(F.pad(x.mT, (0, 0, 0, module.padding[0])), module.weight[:, 0], module.bias).mT


def _is_causal(conv: Any) -> bool:
    return (
        conv.groups == conv.in_channels == conv.out_channels > 1
        and (conv.stride, conv.dilation, conv.padding_mode) == ((1,), (1,), "zeros")
        and conv.padding == (conv.kernel_size[0] - 1,)
        and 1 < conv.kernel_size[0] <= 8
    )


def convolutions_of(module: Module) -> set[Module]:
    """The children whose weights the module gives to a swapped function."""
    form = form_of(module)
    has_convolution = isinstance(form, Redirected) and "causal_conv" in form.op_names
    return {child for child in module.children() if has_convolution and isinstance(child, Conv1d)}


_known: dict[object, Form] = {}


def recognise(module: Module, ops: Ops) -> Form | None:
    """A module whose whole `forward` is a recurrence, or a convolution."""
    cls = type(module)
    if isinstance(module, (RNNBase, RNNCellBase)):
        raise Unrecognised("a recurrence cannot multiply its state by a matrix of weights")
    if cls is Conv1d and _is_causal(module):
        require_own_forward(module)
        return _known.setdefault(ops["causal_conv"], Convolution(ops["causal_conv"], ()))
    for mixer in FORWARDS:
        if re.fullmatch(mixer.name, cls.__name__):
            require_own_forward(module)
            swap = _probe("its forward", cls.forward, mixer, ops, module, ())
            form = Redirected(stand_in({"forward": cls.forward}, "forward", swap), (swap,))
            return _known.setdefault((cls.forward, id(ops)), form)
    is_attention = hasattr(module, "is_causal")  # Kimi Linear's has the family's name, but no recurrence
    if re.search(_OTHER_CLASSES, cls.__name__) and not is_attention:
        raise Unrecognised("its recurrence is no function that patch knows")
    return None
