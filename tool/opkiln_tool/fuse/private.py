"""The private names of PyTorch's that `fuse` uses, bar private_guards.py's, for PyTorch 2.11 to 2.13."""

import builtins
import contextlib
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
import torch._dynamo
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import convert_frame, exc
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._guards import CompileContext, TracingContext, compile_context
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx import _symbolic_trace
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental import symbolic_shapes
from torch.nn.modules.module import _has_any_global_hook
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

from opkiln_runtime.torch.private import forward_mode_is_active, is_eager

from .private_guards import with_missing_guards

__all__ = ["TorchDispatchMode", "forward_mode_is_active", "is_eager"]

disable_dynamo: Callable[..., Any] = torch.compiler.disable
map_only: Callable[..., Any] = _pytree.tree_map_only
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
# Under Dynamo, `traced_apart(wrap, function, *args)` calls `wrap(graph of function)(*inputs of that graph)`.
traced_apart: Callable[..., Any] = dynamo_bypassing_wrapper
_set_tracing_state = vars(torch._C)["_set_tracing_state"]
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

# ATen's operations


def name_of(function: Any) -> str:
    """Only ATen's go by their bare names. A view as another dtype changes the values, so it is no `view`."""
    name = str(function._schema.name).removeprefix("aten::")
    return "view_as_dtype" if function is torch.ops.aten.view.dtype else name


def path_of(function: Any) -> str:
    return f"torch.ops.{function}" if hasattr(function, "_schema") else f"torch.{function.__name__}"


def higher_order_name(target: Any) -> str:
    return str(target.__name__) if isinstance(target, torch._ops.HigherOrderOperator) else ""


def is_view(function: Any) -> bool:
    return bool(function.is_view) or name_of(function) in ("_unsafe_view", "unsafe_split")


def is_random(function: Any) -> bool:
    tags = getattr(function, "tags", ())
    return torch.Tag.nondeterministic_seeded in tags or function.__name__.startswith("rand")


def writes(function: Any) -> bool:
    return bool(function._schema.is_mutable)


def changes_view(function: Any) -> bool:
    return torch.Tag.inplace_view in function.tags


def out_of_place(function: Any) -> Callable[..., Any] | None:
    """The operation that gives what this one writes to its first argument."""
    name = name_of(function)
    if name == "bernoulli_":
        return lambda x, p=0.5, **options: torch.ops.aten.bernoulli.p(x, p, **options)
    if name == "exponential_":  # it is never 0
        return lambda x, rate=1.0, **options: -torch.log1p(-torch.rand_like(x).clamp_min(2**-25)) / rate
    if name == "normal_":
        return lambda x, mean=0.0, std=1.0, **options: torch.randn_like(x, **options) * std + mean
    return getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None


def in_order(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every argument, defaults included."""
    rest = function._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def positional(function: Any, rest: Sequence[Any]) -> list[Any]:
    """Of the arguments after the first, those that may be given by position."""
    pairs = zip(function._schema.arguments[1:], rest, strict=True)
    return [value for argument, value in pairs if not argument.kwarg_only]


def is_composite(function: Any) -> bool:
    """Whether it is only a call of others, which autograd sees."""
    return bool(function._can_decompose())


def decomposition(function: Any) -> Callable[..., Any] | None:
    return decomposition_table.get(function)


# Symbolic numbers


def hint(number: Any) -> Any:
    """Its value in the traced call. A size that depends on data has none, and counts as large."""
    if not isinstance(number, SYMBOLS):
        return number
    return 2**20 + 1 if number.node.hint is None else number.node.hint


def has_hint(number: Any) -> bool:
    return not isinstance(number, SYMBOLS) or number.node.hint is not None


def expression(number: Any) -> Any:
    return number.node.expr


def symbols(number: Any) -> set[Any]:
    return set(number.node.expr.free_symbols) if isinstance(number, SYMBOLS) else set()


def forms_of(number: Any) -> list[Any]:
    """The expressions that stand for it: its own, and the one that guards have since shown it to equal."""
    forms = [number.node._expr, number.node.expr] if isinstance(number, SYMBOLS) else []
    return [form for form in forms if not form.is_number]


def python_text(number: Any, known: Mapping[Any, str]) -> str:
    class Printer(PythonPrinter):
        def _print(self, part: Any, **options: Any) -> str:
            if isinstance(part, sympy.Basic) and part in known:
                return known[part]
            return (
                repr(float(part)) if isinstance(part, sympy.Float) else str(super()._print(part, **options))
            )

    return str(Printer().doprint(number.node.expr))


def is_static(tensor: Tensor) -> bool:
    """Whether its shape is known without its operands' values."""
    return all(symbols(size) <= _given_symbols(size) for size in tensor.shape)


def _given_symbols(size: Any) -> set[Any]:
    return (
        symbols(size).difference(size.node.shape_env.pending_fresh_unbacked_symbols)
        if symbols(size)
        else set()
    )


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Its dims, slowest first, or None if there is only one order."""
    sizes, strides = [*map(hint, tensor.shape)], [*map(hint, tensor.stride())]
    moving = [dim for dim, size in enumerate(sizes) if size != 1]
    moving = [dim for dim in moving if strides[dim]]
    if len(moving) < 2:
        return None
    ranked = iter(sorted(moving, key=strides.__getitem__, reverse=True))
    return tuple(next(ranked) if dim in moving else dim for dim in range(len(sizes)))


# Modes and transforms

without_modes = _disable_current_modes


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides what runs from every mode, transform and tracer, bar the mode that sets the default device."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
    tracer = torch._C._get_tracing_state()
    _set_tracing_state(None)
    kept = [mode for mode in modes if isinstance(mode, DeviceContext)]
    try:
        for mode in kept:
            torch._C._push_on_torch_function_stack(mode)
        with temporarily_clear_interpreter_stack(), _disable_current_modes():
            yield
    finally:
        for _ in kept:
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)
        _set_tracing_state(tracer)


def has_global_hooks() -> bool:
    return bool(_has_any_global_hook())  # type: ignore[no-untyped-call]


def is_fx_tracing() -> bool:
    return bool(_symbolic_trace._is_fx_tracing_flag)


def is_transformed() -> bool:
    """Whether a tensor that requires no gradient may yet be differentiated."""
    return torch._C._are_functorch_transforms_active() or forward_mode_is_active()


def is_plain(tensor: Tensor) -> bool:
    """Whether it is real, and no transform has wrapped it."""
    return not (is_fake(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def has_values(tensor: Tensor) -> bool:
    return not is_fake(tensor)


@contextlib.contextmanager
def faking(examples: Sequence[Any]) -> Iterator[None]:
    """New tensors are fake, and may have the examples' symbolic sizes."""
    numbers = (n for item in examples for n in (item.shape if isinstance(item, Tensor) else [item]))
    shapes = next((n.node.shape_env for n in numbers if isinstance(n, SYMBOLS)), None)
    mode = FakeTensorMode(shape_env=shapes or symbolic_shapes.ShapeEnv(), allow_non_fake_inputs=True)
    has_grad = torch.is_grad_enabled()
    # Inference mode would hand over composite operations whole.
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad), enable_python_dispatcher(), mode:
        yield


# Dynamo

# Sizes and floats are symbolic, and no change to what the function read goes unguarded.
_SETTINGS = {
    "assume_static_by_default": False,
    "specialize_float": False,
    "force_parameter_static_shapes": False,
    "force_nn_module_property_static_shapes": False,
    "automatic_dynamic_local_pgo": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "replay_side_effects": True,
    "record_runtime_overhead": False,
}
# Dynamo traces with the stack of function modes put aside. PyTorch 2.11 sees to that itself.
_FUNCTION_MODES: Any = torch_function_mode_stack_state_mgr
if "torch_function_mode_stack_state_mgr" in convert_frame.trace_frame.__code__.co_names:
    _FUNCTION_MODES = contextlib.nullcontext()
_compile_frame: Callable[..., Any] = convert_frame.compile_frame
TracingError = exc.TorchDynamoException


class Guards(CheckFunctionManager):
    is_stale = False  # an object that a guard knows by its address is gone

    def invalidate(self, obj_str: str) -> None:
        self.is_stale = True

    def checker(self) -> Callable[[Mapping[str, Any]], bool]:
        """Whether a call with these locals passes."""
        check: Callable[[Mapping[str, Any]], bool] = self.guard_manager.root.check
        return check

    def hand_on(self, frame: Mapping[str, Any]) -> None:
        """Checks the guards on sizes again, on symbolic sizes, so that whoever is tracing keeps them."""
        scope = {**symbolic_shapes.SYMPY_INTERP, "L": frame, **(self.guard_manager.global_scope or {})}
        guards = self.guard_manager.root.get_epilogue_lambda_guards()
        for part in (
            text.partition("#")[0].strip() for guard in guards for text in guard.verbose_code_parts()
        ):
            # That a size is 2 or more is left out, as `torch.export` leaves it out.
            if ".size()[" in part and "___" not in part and not re.fullmatch(r"2 <= \S+", part):
                bool(eval(part, scope))


class _TorchWithPlainFloats(types.ModuleType):
    """Dynamo's bytecode makes a tensor of each float, which only costs time where an op takes the float."""

    _as_tensor_fullprec = float

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def trace(
    code: types.CodeType,
    frame: dict[str, Any],
    names: dict[str, Any],
    backend: Callable[[fx.GraphModule], Any],
) -> tuple[Callable[..., Any], Guards]:
    """Dynamo's trace of a function with these locals. It calls what `backend` makes of the graph, if any.

    `torch.compile` would run the function unfused after eight traces, under a mode, or if it is turned off.
    `names` are the globals of the function that it calls.
    """
    # Dynamo finds those by their module's name, unless they are the traced frame's own. Code that `exec` or
    # `doctest` ran has such a name, and yet other globals.
    is_detached = names and getattr(sys.modules.get(names.get("__name__", "")), "__dict__", None) is not names
    scope = names if is_detached else {"__builtins__": vars(builtins), "__name__": __name__}
    before = {*scope}
    stand_ins, wrapped = {}, list[fx.Node]()

    def compile_graph(graph: fx.GraphModule, inputs: Any) -> Any:
        stand_ins[graph.meta["backend_id"]] = run = backend(graph)
        wrapped.extend(
            node
            for node in graph.graph.nodes
            if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        )
        return run

    settings = {name: value for name, value in _SETTINGS.items() if hasattr(torch._dynamo.config, name)}
    with (
        convert_frame.compile_lock,
        torch._dynamo.config.patch(settings),
        with_missing_guards(),
        shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        dynamo_utils.get_metrics_context(),
        compile_context(CompileContext(convert_frame.get_compile_id({}))),
        dynamo_utils.chromium_event_timed("fuse", reset_event_log_on_exit=True, log_pt2_compile_event=True),
    ):
        try:
            with _FUNCTION_MODES:
                output = _compile_frame(
                    code,
                    scope,
                    frame,
                    vars(builtins),
                    (),
                    compile_graph,
                    one_graph=True,
                    restart_reasons=set(),
                )
        except exc.BackendCompilerFailed as error:
            raise error.inner_exception from error.inner_exception.__cause__
        guards = Guards(code, output.tracer_output.output_graph)
    scope.update(stand_ins)  # without Dynamo's wrappers, which cost microseconds
    if wrapped and all(_is_read_as_float(node) for node in wrapped):
        for name in scope.keys() - before:
            if name.startswith("___module_torch_") and scope[name] is torch:
                scope[name] = _TorchWithPlainFloats("torch")
    return types.FunctionType(output.bytecode, scope), guards


def _is_read_as_float(placeholder: fx.Node) -> bool:
    return all(user.target == "item" and has_hint(example(user)) for user in placeholder.users)


def traced_code() -> list[types.CodeType]:
    """The functions that Dynamo has gone through, while its backend runs."""
    context = TracingContext.try_get()
    return [*context.traced_code] if context else []


def example(node: fx.Node) -> Any:
    return node.meta["example_value"]


def origin_of(placeholder: fx.Node) -> str:
    """Where Dynamo found the input, as in `L['args'][0].weight`."""
    found = placeholder.meta.get("grapharg")
    return str(found.source.name) if found and found.source else placeholder.name


def is_users_mistake(error: Exception) -> bool:
    """Whether the function would raise if it ran, rather than being beyond Dynamo."""
    kind = getattr(error, "gb_type", "") or ""
    return isinstance(error, exc.TorchRuntimeError) or any(
        word in kind.lower() for word in ("exception", "assert", "argument", "bind")
    )


def stack_of(error: Exception) -> Sequence[Any]:
    return getattr(error, "real_stack", None) or ()
