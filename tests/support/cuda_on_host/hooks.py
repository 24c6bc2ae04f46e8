"""Redirects CuPy's two CUDA binding modules to Python objects.

The rest of CuPy reaches those modules through Cython's table of exported C functions, which it reads as
it is imported. Changing the table first leaves CuPy itself as it is.
"""

import ctypes
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

# What a function returns, as in c/hooks.c.
_OBJECT, _INT, _HANDLE, _FLOAT = range(4)
_RESULTS = {"int": _INT, "unsigned int": _INT, "intptr_t": _HANDLE, "float": _FLOAT}

_DECODERS: dict[str, Callable[[int], Any]] = {
    "int": lambda word: ctypes.c_int(word).value,
    "unsigned int": lambda word: word & 0xFFFFFFFF,
    "PyObject *": lambda word: ctypes.cast(word, ctypes.py_object).value,
}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def redirect(module: ModuleType, answers: object, core: ctypes.CDLL) -> None:
    """Replace each function of `module` for which `answers` has a method of the same name."""
    core.gpu_hook.restype, core.gpu_hook.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_int]
    for name, capsule in module.__pyx_capi__.items():
        if answer := getattr(answers, name, None):
            result, _, parameters = _capsule_name(capsule).decode().removesuffix(")").partition("(")
            returns = _OBJECT if result.endswith("*") else _RESULTS[result.strip()]
            _set_pointer(capsule, core.gpu_hook(_from_words(answer, parameters), returns))
            setattr(module, name, answer)


def _from_words(answer: Callable[..., Any], parameters: str) -> Callable[..., Any]:
    """Adapt `answer` to the raw machine words of a C call, leaving out Cython's own parameters."""
    kinds = [kind for kind in parameters.split(", ") if not re.search("^void$|skip_dispatch|opt_args", kind)]
    decoders = [_DECODERS.get(kind, int) for kind in kinds]
    return lambda *words: answer(*[decode(word) for decode, word in zip(decoders, words, strict=False)])
