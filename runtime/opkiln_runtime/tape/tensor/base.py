"""The part of Tensor that knows no generated op."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np

from ...core.dispatch import guards
from ...core.dispatch.arguments import plain_operand
from ...core.dispatch.arrays import common_device, device_context, device_name, device_of, is_array, to_host
from ...core.spec import dtypes
from ...core.spec.buffers import HOST
from ...core.spec.description import InputSpec
from ...core.spec.hints import Array, Axes, DTypeLike, Operand, Shape
from ..array_ops import indexing, products, structure
from ..autograd import aliases
from ..autograd.traced import Leaf, Traced, data_of, is_recorded, is_recording, note_overwritten, traced
from . import in_place, numpy_protocols

T = TypeVar("T")


def _array_method(name: str) -> Callable[..., Any]:
    """An array's own method or operator, for a result that has no gradient."""

    def method(self: TensorBase, *operands: Operand, **options: Any) -> Any:
        for other in map(data_of, operands):
            if not (is_array(other) or isinstance(other, int | float | np.generic | list | tuple)):
                return NotImplemented
            common_device(name.strip("_"), [("the Tensor", self._data), ("the other operand", other)])
        function = getattr(type(self._data), name)
        return numpy_protocols.without_gradient(type(self), function, (self, *operands), options)

    return method


def _exact_on_integers(name: str, on_floats: Callable[..., Any]) -> Callable[..., Any]:
    """An op makes floats of masks and indices. Where no operand is a float, the array's own method runs."""
    on_integers = _array_method(name)

    @functools.wraps(on_floats)
    def method(self: TensorBase, *args: Any, **options: Any) -> Any:
        if self._key is not None or self._data.dtype.kind not in "biu" or numpy_protocols.has_floats(args):
            return on_floats(self, *args, **options)
        if name.startswith("__"):
            return on_integers(self, *args)
        # By name, because an array's method takes its options in another order.
        return on_integers(**numpy_protocols.signature(on_floats).bind(self, *args, **options).arguments)

    return method


def _in_place(function: Callable[[Any, Any], Any], symbol: str) -> Callable[[Any, Operand], Any]:
    """`w -= step` changes w's memory, as in NumPy."""

    def method(self: TensorBase, other: Operand) -> Any:
        operand, is_float = self, dtypes.is_float(self.dtype)
        if (
            not (is_float or self.ndim) and is_recording()
        ):  # a count or a position, which is a scalar in NumPy
            return function(self, other)
        if is_recorded(self) or is_recorded(other):
            in_place.check(symbol, self)
            if symbol == "**=" or (symbol in ("*=", "/=", "%=") and is_recorded(other)):
                operand = +self  # the backward reads the old values
        result = function(operand, operand if other is self else other)
        if result.shape != self.shape:
            raise ValueError(
                f"{symbol}: the result must keep the Tensor's shape {self.shape}, got {result.shape}"
            )
        if not (is_float or np.can_cast(result.dtype, self.dtype, "same_kind")):
            raise TypeError(f"{symbol}: a Tensor of dtype {self.dtype} cannot hold a {result.dtype} result")
        if result.requires_grad or (not is_float and is_recording()):
            return in_place.update(self, result.astype(self.dtype, copy=False))
        self._overwrite(symbol, (...,), result._data)
        return self

    return method


class _Method:
    """An array's method that is NumPy's function of the same name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, tensor: T, owner: type) -> Callable[..., T]:
        return self._function if tensor is None else functools.partial(self._function, tensor)


class TensorBase(Traced):
    __slots__ = ()
    _ops: ModuleType  # the package of the generated subclass

    def __init_subclass__(cls) -> None:
        if TensorBase in cls.__bases__:  # the generated class, whose methods are ops
            for name in [*vars(cls), "__matmul__", "__rmatmul__"]:
                if hasattr(np.ndarray, name) and callable(method := getattr(cls, name)):
                    setattr(cls, name, _exact_on_integers(name, method))

    def __init__(self, data: Operand, requires_grad: bool = False) -> None:
        if isinstance(data, TensorBase):
            data._refuse_if_recorded("Tensor(t)", "use t itself, or t.detach() for a constant")
            aliases.note_detached(self, data)
        data = plain_operand("Tensor", InputSpec("data"), data_of(data))
        self._data = data if is_array(data) else np.asarray(data)
        self._key = None
        self.requires_grad = requires_grad

    @property
    def requires_grad(self) -> bool:
        """Whether an open tape records what is done with this Tensor."""
        return self._key is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and not dtypes.is_float(self.dtype):
            raise TypeError(f"Tensor: requires_grad needs {dtypes.FLOAT_NAMES}, got dtype {self.dtype}")
        self._key = (self._key or Leaf()) if wanted else None

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def size(self) -> int:
        return int(self._data.size)

    @property
    def dtype(self) -> dtypes.DType:
        return self._data.dtype

    @property
    def device(self) -> str:
        """``"cpu"``, or ``"cuda:0"`` and so on."""
        return device_name(device_of(self._data))

    def numpy(self) -> np.ndarray[Any, Any]:
        """The values as a NumPy array: the same memory on the CPU, a copy from a GPU. No gradient follows."""
        return to_host(self.data)

    def item(self) -> Any:
        """The value of a Tensor of one element, as a Python number."""
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def detach(self) -> Self:
        """The same memory, with no gradient."""
        alias = traced(type(self), self.data)
        aliases.note_detached(alias, self)
        return alias

    def to(self, device: str) -> Self:
        """The Tensor on ``"cpu"``, on ``"cuda"`` (CuPy's current device) or on ``"cuda:1"`` and so on."""
        kind, _, number = device.partition(":") if isinstance(device, str) else ("", "", "")
        if device != "cpu" and not (kind == "cuda" and (device == kind or number.isdecimal())):
            raise ValueError(f"to: device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
        target = HOST
        if kind == "cuda":
            from ...core.backends.cuda import choose_device

            target = choose_device(int(number) if number else None)
        if target == device_of(self._data):
            return self
        moved: Self = structure.move(self, target)
        moved.requires_grad = self.requires_grad  # outside a tape, a param stays a param
        return moved

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Self:
        """A copy in another dtype, rounded once."""
        parsed = dtypes.parse(dtype)
        if parsed is None or not dtypes.is_loadable(parsed):
            raise TypeError(f"astype: dtype must be {dtypes.FLOAT_NAMES}, integer or boolean, got {dtype!r}")
        return structure.astype(self, parsed) if copy or parsed != self.dtype else self

    def reshape(self, *shape: int | Sequence[int], order: str = "C") -> Self:
        sizes = _integers("reshape", "shape", shape)
        if order not in ("C", "F"):
            raise TypeError(f"reshape: order must be 'C' or 'F' for a Tensor, got {order!r}")
        return structure.reshape(self, sizes) if order == "C" else structure.reshape(self.T, sizes[::-1]).T

    def ravel(self, order: str = "C") -> Self:
        is_view = self._data.flags.f_contiguous if order == "F" else self._data.flags.c_contiguous
        return (self if is_view else +self).reshape(self.size, order=order)

    def flatten(self, order: str = "C") -> Self:
        return +self.reshape(self.size, order=order)

    def clip(self, min: Operand = None, max: Operand = None) -> Self:
        return np.clip(self, min, max)  # type: ignore[return-value]

    def sort(self, axis: int = -1, kind: str | None = None) -> None:
        """Sorts in place, as an array's method does. ``np.sort(t)`` gives a new Tensor."""
        _in_place(np.sort, "sort")(self, axis)

    def copy(self, order: str = "C") -> Self:
        return +self if order in ("K", "A") else self.flatten(order).reshape(self.shape, order=order)

    @property
    def real(self) -> Self:
        return self

    squeeze, take, repeat = _Method(np.squeeze), _Method(np.take), _Method(np.repeat)
    var, std, prod = _Method(np.var), _Method(np.std), _Method(np.prod)
    cumsum, cumprod, conj = _Method(np.cumsum), _Method(np.cumprod), _Method(np.conj)
    dot, trace, diagonal = _Method(np.dot), _Method(np.trace), _Method(np.diagonal)

    def argsort(self, axis: int | None = -1, kind: Literal["stable"] | None = None) -> Array:
        return np.argsort(self, axis, kind=kind)

    def transpose(self, *axes: int | Sequence[int] | None) -> Self:
        """The axes in the given order, as in NumPy; reversed if none is given."""
        if not axes or axes[0] is None:
            return structure.transpose(self, range(self.ndim)[::-1])
        return structure.transpose(self, _integers("transpose", "axes", axes))

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        return structure.swapaxes(self, axis1, axis2)

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.swapaxes(-1, -2)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self._query("any", axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Self:
        return self._query("all", axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Self:
        return self._query("argmax", axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Self:
        return self._query("argmin", axis, keepdims)

    def _query(self, method: str, axis: Axes, keepdims: bool) -> Self:
        """A reduction to booleans or indices, which have no gradient."""
        with device_context(self._data):
            return type(self)(getattr(self._data, method)(axis=axis, keepdims=keepdims))

    def __matmul__(self, other: Operand) -> Self:
        return products.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Self:
        return products.matmul(other, self)

    def __getitem__(self, index: Any) -> Self:
        return indexing.take(self, index)

    def __setitem__(self, index: Any, value: Operand) -> None:
        for tensor in (self, value):
            if isinstance(tensor, TensorBase):
                tensor._refuse_if_recorded(
                    "item assignment", "build the result with opkiln.where, concatenate or stack"
                )
        self._overwrite("item assignment", indexing.plain_index(self._data, index)[0], data_of(value))

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __pos__(self) -> Self:
        return self.astype(self.dtype)

    def __divmod__(self: Any, other: Operand) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return bool(to_host(self._data))

    def __float__(self) -> float:
        self._refuse_if_recorded(
            "float(t), which math.exp(t) and array[i] = t call too,",
            "write np.exp for math.exp, and np.stack for array[i] = t. To log a value, use t.item()",
        )
        return float(self.item())

    def __int__(self) -> int:
        return int(to_host(self._data).item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"a Tensor must be one integer to count as one, got {self.dtype} of {self.shape}")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(to_host(self._data).item(), spec) if spec else str(self)

    __lt__, __le__, __gt__, __ge__ = map(_array_method, ("__lt__", "__le__", "__gt__", "__ge__"))
    __eq__, __ne__, __invert__ = map(_array_method, ("__eq__", "__ne__", "__invert__"))
    __and__, __or__, __xor__ = map(_array_method, ("__and__", "__or__", "__xor__"))
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lshift__, __rlshift__ = map(_array_method, ("__lshift__", "__rlshift__"))
    __rshift__, __rrshift__ = map(_array_method, ("__rshift__", "__rrshift__"))
    __iand__, __ior__ = _in_place(operator.and_, "&="), _in_place(operator.or_, "|=")
    __ilshift__, __irshift__ = _in_place(operator.lshift, "<<="), _in_place(operator.rshift, ">>=")
    __iadd__, __isub__ = _in_place(operator.add, "+="), _in_place(operator.sub, "-=")
    __imul__, __itruediv__ = _in_place(operator.mul, "*="), _in_place(operator.truediv, "/=")
    __imod__, __ifloordiv__ = _in_place(operator.mod, "%="), _in_place(operator.floordiv, "//=")
    __ipow__, __ixor__ = _in_place(operator.pow, "**="), _in_place(operator.xor, "^=")
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        values = to_host(self._data)
        if values.dtype.kind == "V":  # NumPy cannot align bfloat16
            values = values.astype(np.float32)
        notes = [np.array2string(values, separator=", ", prefix="Tensor(")]
        if not 0 < self.size <= np.get_printoptions()["threshold"]:
            notes.append(f"shape={self.shape}")
        notes.append(f"dtype={self.dtype}")
        if self.device != "cpu":
            notes.append(f"device={self.device!r}")
        if self.requires_grad:
            notes.append("requires_grad=True")
        return f"Tensor({', '.join(notes)})"

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse_if_recorded(
            "a copy", "write +t for a copy that keeps it, and np.stack for a list of them"
        )
        # Pickle would carry a tape's read-only flag over to the copy, where nothing would ever clear it.
        is_locked = isinstance(self._data, np.ndarray) and not self._data.flags.writeable
        return type(self), (self.data.copy() if is_locked else self.data, self.requires_grad)

    def _as_array(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        self._refuse_if_recorded(
            "np.asarray",
            "write array @ t for array.dot(t), opkiln.stack([t0, t1]) for np.array([t0, t1]), and an op "
            "such as opkiln.softmax for SciPy's. Wrap any other function with opkiln.custom_gradient. "
            "To log a value, use t.item() or t.tolist()",
        )
        if not isinstance(self._data, np.ndarray):
            raise TypeError(f"np.asarray would move a Tensor from {self.device} unasked; call its numpy()")
        return np.array(self.data, dtype=dtype, copy=copy)

    # A type checker that saw `__array__` would take `array * tensor` for an array. With `__buffer__` in its
    # place, a Tensor is still an `ArrayLike`.
    if TYPE_CHECKING:

        def __buffer__(self, flags: int, /) -> memoryview: ...
    else:
        __array__ = _as_array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return numpy_protocols.dispatch(type(self), name, getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return numpy_protocols.dispatch(type(self), name, function, args, options)

    def _overwrite(self, op: str, index: tuple[Any, ...], values: Array) -> None:
        common_device(op, [("the Tensor", self._data), ("the value", values)])
        guards.check_writable(op, "the Tensor", self._data)
        with device_context(self._data):
            self._data[index] = values
        note_overwritten(self)

    def _refuse_if_recorded(self, what: str, advice: str) -> None:
        if is_recorded(self):
            raise TypeError(f"{what} would drop the gradient of a Tensor that a tape is recording; {advice}")


def _integers(op: str, name: str, arguments: Sequence[Any]) -> tuple[int, ...]:
    """The integers in `f(1, 2)` or in `f((1, 2))`."""
    if len(arguments) == 1 and (isinstance(arguments[0], Sequence) or getattr(arguments[0], "shape", None)):
        arguments = arguments[0]
    try:
        return tuple(map(operator.index, arguments))
    except TypeError:
        raise TypeError(f"{op}: {name} must be integers, got {tuple(arguments)}") from None
