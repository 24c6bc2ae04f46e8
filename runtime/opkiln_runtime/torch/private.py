"""Every private name of PyTorch's that the bridge uses.

Those that only save time have a public fallback. The others have none, and are as old as `torch.compile`.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad


def _find(path: str) -> Any:
    """What `torch.<path>` names, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


# Needed

below_autograd = torch._C._AutoDispatchBelowAutograd  # what PyTorch's own `register_autograd` uses
check: Callable[[Any], None] = torch._check
disable_dynamo = _disable_dynamo  # the public decorator would import the compiler at once
forward_mode_enabled = forward_ad._set_fwd_grad_enabled
functorch_is_active = torch._C._are_functorch_transforms_active
is_zero_tensor = methodcaller("_is_zerotensor")
library_path: str = torch._C.__file__
map_tensors = torch.utils._pytree.tree_map_only
OpOverloadPacket: Any = torch._ops.OpOverloadPacket
version_of = attrgetter("_version")  # counts a tensor's changes in place
without_torch_function = torch._C.DisableTorchFunctionSubclass


def forward_mode_is_active() -> bool:
    return forward_ad._current_level >= 0


def has_hooks(module: torch.nn.Module) -> bool:
    """Of its own, or for all modules."""
    shared = torch.nn.modules.module
    return bool(
        (module._forward_hooks or module._forward_pre_hooks)
        or (module._backward_hooks or module._backward_pre_hooks)
        or (shared._global_forward_hooks or shared._global_forward_pre_hooks)
        or (shared._global_backward_hooks or shared._global_backward_pre_hooks)
    )


# Faster than their fallbacks

# DLPack's C interface, through which the C++ launcher reads tensors. Without it Python does.
dlpack_exchange_api = _find("Tensor.__dlpack_c_exchange_api__")
empty_strided_cpu = _find("_C._dynamo.guards._empty_strided_cpu") or (
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
)
raw_stream = _find("_C._cuda_getCurrentRawStream") or (lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
autocast_may_be_on = _find("_C._is_any_autocast_enabled") or (lambda: True)
is_tracing = _find("_C._is_tracing") or _find("jit.is_tracing")
cpu_multiplies_bfloat16 = _find("ops.mkldnn._is_mkldnn_bf16_supported") or (lambda: False)
cpu_capabilities: Callable[[], Mapping[str, Any]] = _find("cpu.get_capabilities") or dict
onednn_linear = _find("ops.mkldnn._linear_pointwise")  # without it, `F.linear`


def _dispatch_check() -> Callable[[], bool]:
    try:
        thread_keys, keys, key = (
            torch._C._dispatch_tls_local_include_set,
            torch._C.DispatchKeySet,
            torch._C.DispatchKey,
        )
        unusual = ~(keys(key.BackendSelect) | keys(key.ADInplaceOrView)).raw_repr()
    except AttributeError:
        return lambda: False  # every call then goes through the dispatcher, which is always right
    is_compiling = torch.compiler.is_compiling
    return lambda: (
        not (is_compiling() or thread_keys().raw_repr() & unusual or forward_ad._current_level >= 0)
    )


# Whether no compiler, tracer, mode or transform has to see what this thread does to tensors.
is_eager = _dispatch_check()
