"""Guards that Dynamo leaves out. Without one, a trace would outlive a change to what the function read."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource

Method = Callable[..., Any]


def _missing_key(table: Any, original: Method, translator: Any, key: Any) -> Any:
    """The function may catch the `KeyError`, as `os.environ.get` does."""
    if key not in table:
        table.install_dict_contains_guard(translator, [key])
    return original(table, translator, key)


def _has_attribute(owner: Any, original: Method, translator: Any, name: str) -> Any:
    _guard_presence(owner, name)
    return original(owner, translator, name)


def _missing_attribute(owner: Any, original: Method, translator: Any, name: str) -> Any:
    try:
        return original(owner, translator, name)
    except exc.ObservedAttributeError:
        _guard_presence(owner, name)
        raise


def _guard_presence(owner: Any, name: str) -> None:
    if not owner.source:
        return
    if "attr" in inspect.signature(GuardBuilder.HASATTR).parameters:
        install_guard(owner.source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))
    else:  # PyTorch 2.11
        install_guard(AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))


def _method(method: Any, original: Method, *args: Any, **keywords: Any) -> Any:
    """Its class may be given another under that name."""
    if method.source_fn:
        install_guard(method.source_fn.make_guard(GuardBuilder.CLOSURE_MATCH))
    return original(method, *args, **keywords)


_WRAPPERS: list[tuple[type, str, Method]] = [
    (variables.ConstDictVariable, "getitem_const_raise_exception_if_absent", _missing_key),
    (variables.PythonModuleVariable, "call_obj_hasattr", _has_attribute),
    (variables.PythonModuleVariable, "var_getattr", _missing_attribute),
    (variables.UserDefinedObjectVariable, "var_getattr", _missing_attribute),
    (variables.UserMethodVariable, "call_function", _method),
]


@contextlib.contextmanager
def with_missing_guards() -> Iterator[None]:
    """Only under Dynamo's lock, so that no trace of `torch.compile`'s sees the wrappers."""
    with contextlib.ExitStack() as stack:
        for cls, name, wrapper in _WRAPPERS:
            wrapped = functools.partialmethod(wrapper, getattr(cls, name))
            stack.enter_context(mock.patch.object(cls, name, wrapped))
        yield
