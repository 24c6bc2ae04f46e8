"""Which names a schema may use, and which would clash in the generated package."""

import keyword
import re
import sys
from collections.abc import Iterator, Mapping

from . import limits
from .document import DataNode, quoted, subject_of
from .model import Axis, Op
from .problems import Problem

BUILTIN_PACKAGE = "opkiln"
OPTIMIZER_NAMES = frozenset({"p", "grad", "step", "params", "state", "state_dict", "load_state_dict", "self"})
_ARGUMENTS = frozenset({"out", "axis", "wanted", "upstream", "dim"})
_MODULES = frozenset({"optim", "torch"})
_BUILTIN_EXPORTS = frozenset(
    {"GradientTape", "Tensor", "concatenate", "cpu_info", "custom_gradient", "detect_anomaly", "grad"}
    | {"get_num_threads", "matmul", "release_memory", "set_num_threads", "stack", "value_and_grad"}
    | {"hessian", "jacobian", "jvp", "manual_seed", "vjp"}
)
_TENSOR_ATTRIBUTES = frozenset(
    {"T", "astype", "data", "detach", "device", "dtype", "item", "mT", "ndim", "numpy", "ravel", "reshape"}
    | {"requires_grad", "shape", "size", "swapaxes", "to", "tolist", "transpose"}
    | {"all", "any", "argmax", "argmin"}
)
_IMPORTED = frozenset({"numpy", "ml_dtypes", "cupy", "torch", "opkiln_runtime", "opkiln_tool"})


def name_fault(name: str) -> str:
    """Why this cannot name anything, or "" if it can."""
    if keyword.iskeyword(name):
        return f'"{name}" is a Python keyword; did you mean "{name}_"?'
    if len(name) > limits.NAME_CHARACTERS:
        return f"the name {quoted(name)} is longer than {limits.NAME_CHARACTERS} characters"
    if re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        return ""
    mended = re.sub(r"[-. ]+", "_", name).strip("_")
    hint = f'; did you mean "{mended}"?' if mended != name and not name_fault(mended) else ""
    return f"{quoted(name)} is not a name: use ASCII letters, digits and _, and start with a letter{hint}"


def package_fault(name: str) -> str:
    """A package inside another is dotted, as in `mylib.kernels`, and may be private: `mylib._kernels`."""
    top, *inner = name.split(".")
    if top in sys.stdlib_module_names or top in _IMPORTED or (inner and top == BUILTIN_PACKAGE):
        other = quoted(f"{top}_ops{name.removeprefix(top)}")
        return f'the package {quoted(name)} would shadow the module "{top}"; choose another, such as {other}'
    if not all([top, *inner]):
        return name_fault(name)
    parts = [top, *(re.sub(r"^_(?=[A-Za-z])", "", part) for part in inner)]
    return next(filter(None, map(name_fault, parts)), "")


def reserved_arguments(op: Op, package: str) -> frozenset[str]:
    """The arguments that the generator adds to this op's functions, and the functions that those call."""
    added = {"dtype": op.dtype_argument, "reduction": op.loss is not None, "keepdims": op.axis is Axis.ANY}
    added["self"] = package == BUILTIN_PACKAGE  # whose ops are methods too
    added |= dict.fromkeys(["state", "grad_state", "return_state", "reverse"], bool(op.state))
    return (
        _ARGUMENTS
        | {f"{op.name}_backward", f"record_{op.name}"}
        | {name for name, present in added.items() if present}
    )


def clashes(package: str, sections: Mapping[str, Mapping[str, DataNode]]) -> Iterator[Problem]:
    """Check the names of all entries, given under "ops" and "optimizers", against each other."""
    taken = {}
    for name in sections["ops"]:
        taken[f"{name}_backward"] = f"the backward of op {quoted(name)}"
        taken[f"record_{name}"] = f"the tape function of op {quoted(name)}"
    if package == BUILTIN_PACKAGE:
        taken |= {name: f"{package}.{name}" for name in _BUILTIN_EXPORTS}
        taken |= {name: f"Tensor.{name}" for name in _TENSOR_ATTRIBUTES}
    files = {name: f'the module "{name}"' for name in _MODULES}

    for section, entries in sections.items():
        for name, node in entries.items():
            subject = subject_of((section, name))
            fault = name_fault(name)
            if not fault and section == "ops" and name in taken:
                fault = f"the name clashes with {taken[name]} in the generated package"
            elif not fault and name.lower() in files:
                fault = f"the name clashes with {files[name.lower()]} in the generated package"
                if not files[name.lower()].endswith(f'"{name}"'):
                    fault += ", since some file systems ignore case"
            files.setdefault(name.lower(), subject)
            if fault:
                yield Problem(node.key_location, subject, fault)
