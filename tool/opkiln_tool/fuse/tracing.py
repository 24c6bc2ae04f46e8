"""Runs a graph of Dynamo's on fake tensors, and gives each call of ATen's to its rule."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from . import origins, private
from .axes import holds
from .memory import Memory
from .nodes import Array, Leaf, Number, Value
from .origins import Frame, FuseError, Origin, users_frame
from .program import Graph
from .rules import RULES, decomposition
from .rules.elementwise import COMPARISONS, cast
from .values import called, filled, fits_float32, step

ADVICE = {
    "_local_scalar_dense": "it reads a tensor's value into Python; keep the value a tensor",
    "_native_batch_norm_legit": "in training it writes to its running statistics; call it outside",
    "opkiln": "it is a fused op already; call it outside, or write it with PyTorch's functions",
    "index": "a formula has no such indexing; use gather or torch.where, or index outside",
    "_assert_async": "it checks a tensor's values; check them outside",
    "autograd_function_apply": (
        "an autograd.Function has a backward of its own; write it as in x + (x.round() - x).detach(), "
        "or as an op with a written backward"
    ),
}
_WITH_OLD_GRADIENT = "stop_gradient(a) + where(abs(b) < inf, b - stop_gradient(b), 0)"
_UNKNOWN = "no formula can say it; compute it outside the fused function"
# PyTorch makes these, and a kernel reads them.
_SOURCES = ("arange", "linspace", "eye", "randn", "randn_like", "randint", "randint_like")
_COPIES = ("clone", "_to_copy")

_FACTORY = re.compile(r"\w+_like|new_\w+|empty\w*|zeros|ones|full|rand\w*|arange|scalar_tensor")


class Source(NamedTuple):
    """What Dynamo read to make a graph."""

    name: str
    inputs: Sequence[str]  # a name for each of the graph's
    parameters: Sequence[str]  # of the function
    literals: Container[float]  # the numbers in its text
    variables: Container[str]  # the names of its locals
    is_transformed: bool  # so any input may be differentiated
    is_compiled: bool = False  # by `torch.compile`, as part of a larger graph


class _Translator(private.TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memories: dict[int, tuple[Tensor, Memory]] = {}
        self.had_grad = torch.is_grad_enabled()
        self._last = ""  # the name of the last operation
        self.stops_gradients = False  # by `no_grad`
        self.checks: list[Array] = []  # of indices, which PyTorch makes

    def bind(self, tensor: Tensor, memory: Memory) -> None:
        memory.like = tensor.detach()  # an operation in place may change the tensor's own shape
        self._memories[id(tensor)] = tensor, memory

    def memory(self, tensor: Tensor) -> Memory:
        if id(tensor) not in self._memories:
            array = Array([*tensor.shape], tensor.dtype, tensor.device, "constant", constant=tensor)
            array.requires_grad = tensor.requires_grad
            self.bind(tensor, Memory(array, is_argument=True))
        return self._memories[id(tensor)][1]

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = private.name_of(function), kwargs or {}
        if function.namespace == "prim" or name.startswith(("sym_", "is_")):
            return function(*args, **kwargs)
        if torch.is_grad_enabled() > self.had_grad:
            raise FuseError(
                "it runs with gradients turned on, and the call has them off; turn them on outside"
            )
        if kwargs.get("generator"):
            raise FuseError("it draws from a generator of yours; draw outside, and pass the numbers in")
        if name == "clone" and origins.current.get().operation == "`dropout`":
            return args[0]  # as it is in evaluation, unless it is traced
        if name.startswith("lift_fresh"):
            return self._constant(args[0])
        traced_as, last, self._last = decomposition(function), self._last, name
        if private.is_composite(function) and not traced_as:
            with self:
                return function.decompose(*args, **kwargs)
        if private.writes(function) and not traced_as:
            return self._in_place(function, args, kwargs)
        if name == "index" and not self._picks_from_rows(*args):
            traced_as = None
        if name == "_assert_async" and (condition := self.memory(args[0]).read().array):
            return self.checks.append(condition.view((), function, *args[1:]))
        if not (name in RULES or name in _SOURCES or traced_as or _is_on_integers(args)):
            raise FuseError(ADVICE.get(name) or ADVICE.get(function.namespace, _UNKNOWN))
        result = function(*args, **kwargs)
        results = [*result] if isinstance(result, tuple | list) else [result]
        if not all(isinstance(item, Tensor) and private.is_static(item) for item in results):
            raise FuseError(ADVICE.get(name, "its result depends on a tensor's values; compute it outside"))
        for tensor in results:
            _check(tensor)
        arguments = private.in_order(function, args, kwargs)
        if traced_as:
            with self:
                found = traced_as(*args, **kwargs)
            memories = [*map(self.memory, found if isinstance(found, tuple | list) else [found])]
            if not private.is_view(function):
                pairs = zip(results, memories, strict=True)
                memories = [Memory(cast(like, memory.read())) for like, memory in pairs]
        elif (
            name == "detach"
            and _FACTORY.fullmatch(last)
            and self.memory(args[0]).origin is origins.current.get()
        ):
            memories = [self.memory(args[0])]  # PyTorch's own, of a new tensor that this mode also holds
        elif name in RULES and private.is_view(function):
            memories = [Memory(None, self.memory(args[0]), function, arguments[1:])]
        else:
            memories = [*map(Memory, self._values(function, result, args, kwargs))]
        for tensor, memory in zip(results, memories, strict=True):
            self.bind(tensor, self._outside_autograd(memory) if self._is_in_no_grad() else memory)
        return result

    def _values(self, function: Any, result: Any, args: Any, kwargs: Any) -> Sequence[Value | Array | None]:
        name = private.name_of(function)
        args, kwargs = private.map_only(Tensor, lambda tensor: self.memory(tensor).read(), (args, kwargs))
        values = [item for item in private.leaves((args, kwargs)) if isinstance(item, Value)]
        if name in _SOURCES and values:  # only its shape counts
            source, options = getattr(torch, name.removesuffix("_like")), {"dtype": result.dtype}
            return [called(result, source, *args[1:], [*result.shape], device=result.device, **options)]
        is_ready = isinstance(result, Tensor) and all(value.array for value in values)
        if name in _SOURCES or (is_ready and _is_for_pytorch(function, result, args, values)):
            return [called(result, function, *args, **kwargs)]
        if name not in RULES:
            raise FuseError(_UNKNOWN)
        found = RULES[name](result, *private.in_order(function, args, kwargs))
        if not isinstance(result, Tensor):
            return [value and replace(value, array=None) for value in found]
        # PyTorch can make these too, for a result, an index or a factor that has to be in memory.
        is_simple = isinstance(found.node, Number) or (name in _COPIES and result.is_floating_point())
        is_simple |= _is_on_integers([result, *values]) and not private.is_random(function)
        array = called(result, function, *args, **kwargs) if is_ready and is_simple else None
        return [replace(found, array=array)]

    def _picks_from_rows(self, x: Tensor, indices: Sequence[Tensor | None]) -> bool:
        *rows, index = indices
        if index is None or index.dtype == torch.bool or len(indices) != x.ndim or x.ndim > 2:
            return False
        return all(
            row is not None
            and getattr(self.memory(row).read().array, "function", None) is torch.ops.aten.arange.default
            and holds(row.size(0) == x.size(0))
            and row.shape == index.shape
            for row in rows
        )

    def _constant(self, tensor: Tensor) -> Tensor:
        """What `torch.tensor` makes."""
        with private.without_modes():
            number = tensor.item() if tensor.ndim == 0 else None
        result = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        _check(result)
        copy = self.memory(tensor).read().array
        assert copy
        array = copy.view(copy.shape, torch.clone)
        self.bind(result, Memory(array if number is None else replace(filled(result, number), array=array)))
        return result

    def _in_place(self, function: Any, args: Any, kwargs: Any) -> Any:
        target, pure = args[0], private.out_of_place(function)
        if pure is None or not isinstance(target, Tensor):
            raise FuseError(
                ADVICE.get(private.name_of(function), "it writes to `out`; use its result instead")
            )
        with self:
            result = pure(*args, **kwargs)
        memory = self.memory(target)
        if private.changes_view(function) and not memory.is_argument:
            self.bind(function(*args, **kwargs), self.memory(result))
            return target
        old, new = memory.root.read(), self.memory(result).read()
        memory.write(new if new.dtype == target.dtype else cast(target, new))
        if self._is_in_no_grad() and not memory.root.is_untracked and old.dtype.is_floating_point:
            memory.root.value = step(_WITH_OLD_GRADIENT, memory.root.read(), old)
        return function(*args, **kwargs)

    def _is_in_no_grad(self) -> bool:
        return self.had_grad > torch.is_grad_enabled()

    def _outside_autograd(self, memory: Memory) -> Memory:
        self.stops_gradients = True
        if memory.value and memory.value.dtype.is_floating_point:
            memory = Memory(step("stop_gradient(a)", memory.read()))
        return replace(memory, is_untracked=True)


def _check(tensor: Tensor) -> None:
    if tensor.is_complex() or tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
        raise FuseError(
            f"a formula takes dense tensors of real numbers, got {tensor.layout} and {tensor.dtype}"
        )


def _is_on_integers(args: Any) -> bool:
    dtypes = [item.dtype for item in private.leaves(args) if isinstance(item, Tensor | Value)]
    return bool(dtypes) and not any(dtype.is_floating_point for dtype in dtypes)


def _is_for_pytorch(function: Any, result: Tensor, args: Any, values: Sequence[Value]) -> bool:
    """Whether a call on arguments alone is left to PyTorch: a move, or integer arithmetic, such as on labels.

    A kernel's arithmetic is in floats, which neither hold every integer nor wrap around.
    """
    name = private.name_of(function)
    if not values or private.is_view(function):
        return False
    if name in _COPIES and result.device != values[0].device:
        return True
    if not _is_on_integers([result, *values]):
        return False
    if name in COMPARISONS:
        return not any(map(fits_float32, args))
    is_mask = result.dtype == torch.bool or (name in _COPIES and values[0].dtype == torch.bool)
    return name not in RULES or not is_mask


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, source: Source, translator: _Translator) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self._source, self._translator = source, translator
        self._inputs = dict(zip(graph.graph.find_nodes(op="placeholder"), source.inputs, strict=True))

    def run(self, *args: Any, **options: Any) -> Any:
        try:
            return super().run(*args, **options)
        except BaseException:  # the graph has `with` blocks as plain calls, so those that are open stay so
            for node, value in reversed(self.env.items()):
                if (
                    isinstance(value, torch.autocast | torch.inference_mode)
                    and not node.users.keys() & self.env
                ):
                    value.__exit__(None, None, None)
            raise

    def run_node(self, node: fx.Node) -> Any:
        if node.op in ("placeholder", "get_attr", "output"):
            return super().run_node(node)
        args = self.fetch_args_kwargs_from_env(node)[0]
        if node.target == "item" and not isinstance(args[0], Tensor):
            return args[0]
        if node.target is private.traced_apart:  # a call of another fused function
            source = self._source._replace(inputs=[*map(self._number_name, node.args[2:])])
            return _Interpreter(args[1], source, self._translator).run(*args[2:])
        with origins.at(self._origin(node)):
            if name := private.higher_order_name(node.target):
                raise FuseError(ADVICE.get(name, _UNKNOWN))
            result = super().run_node(node)
        self._name(result, re.sub(r"_\d+$", "", node.name))
        return result

    def _origin(self, node: fx.Node) -> Origin:
        variables: dict[float, str] = {}
        items: list[Any] = []
        fx.node.map_aggregate((node.args, node.kwargs), items.append)
        for item in items:
            if isinstance(item, fx.Node) and isinstance(self.env[item], (float, int, *private.SYMBOLS)):
                variables[private.hint(self.env[item])] = self._number_name(item)
            elif type(item) in (int, float) and item not in self._source.literals:
                variables.setdefault(item, "")
        numbers = [*variables, *(item for item in items if type(item) in (int, float))]
        found = re.findall(r'File "(.*)", line (\d+), in (.*)', node.meta.get("stack_trace") or "")
        frame = users_frame(Frame(file, int(line), function) for file, line, function in found)
        return Origin(
            f"`{getattr(node.target, '__name__', node.target)}`",
            frame,
            numbers,
            variables,
            self._source.is_compiled,
        )

    def _number_name(self, node: Any) -> str:
        given = self._inputs.get(node.args[0] if node.target == "item" and node.args else node)
        return given or (node.name if node.name in self._source.variables else "")

    def _name(self, result: Any, name: str) -> None:
        """Dynamo names a node after the local that it was stored in."""
        if isinstance(result, Tensor) and name in self._source.variables:
            memory = self._translator.memory(result)
            value = memory.root.value
            if isinstance(value, Value) and not isinstance(value.node, Leaf | Number):
                value.node.name = value.node.name or name
            elif isinstance(value, Array):
                value.name = value.name or name
            memory.name = name


def translate(
    graph: fx.GraphModule, examples: Sequence[Any], floats: Mapping[int, Any], source: Source
) -> Graph:
    """`examples` are like the graph's inputs. `floats` has the number that each of some of them holds."""
    translator = _Translator()
    inputs, fakes = [], []
    with private.faking(examples):
        for position, (name, example) in enumerate(zip(source.inputs, examples, strict=True)):
            fake = item = floats.get(position, example)
            if isinstance(item, Tensor):
                with origins.at(Origin(f"`{name}`")):
                    _check(item)
                fake = torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=item.device)
                item = Array([*fake.shape], fake.dtype, fake.device, name)
                item.position = [*source.parameters, *source.inputs].index(name)
                item.requires_grad = example.requires_grad or source.is_transformed
                item.is_in_order = [*(order := private.memory_order(fake) or ())] == sorted(order)
                translator.bind(fake, Memory(item, is_argument=True))
            inputs.append((name, item))
            fakes.append(fake)
        with translator:
            results = _Interpreter(graph, source, translator).run(*fakes)
        if torch.is_grad_enabled() != translator.had_grad:
            raise FuseError("it is left changed; use a `with` block", Origin("the mode of autograd"))
        if translator.stops_gradients and private.forward_mode_is_active():
            raise FuseError(
                "forward mode differentiates through no_grad; write detach()", Origin("`no_grad`")
            )
        outputs = _outputs(translator, results)
    return Graph(source.name, inputs, outputs, translator.checks)


def _outputs(translator: _Translator, results: Sequence[Any]) -> list[Any]:
    """An array for each result. Results that share memory in PyTorch share it here too."""
    tensors = [result for result in results if isinstance(result, Tensor)]
    roots = [translator.memory(tensor).root for tensor in tensors]
    stage: list[Value] = []
    arrays: dict[Memory, Array] = {}

    def array_in(memory: Memory) -> Array:
        if memory not in arrays:
            value = memory.read()
            if memory.base and (roots.count(memory.root) > 1 or memory.root.is_argument):
                arrays[memory] = memory.viewed(array_in(memory.base))
            elif value.array:
                arrays[memory] = value.array
            else:
                stage.append(replace(value, order=private.memory_order(memory.like)))
                arrays[memory] = Array(
                    value.shape, value.dtype, value.device, stage=stage, index=len(stage) - 1
                )
        return arrays[memory]

    return [array_in(translator.memory(item)) if isinstance(item, Tensor) else item for item in results]
