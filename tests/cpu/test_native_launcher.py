"""The C++ launcher agrees with Python, and with the real headers, about all that crosses between them."""

import re
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import opkiln as ok
import scripts
from opkiln_runtime.core.backends.cpu import compiler, native, structs
from opkiln_runtime.core.cache.store import CompileError
from opkiln_runtime.core.dispatch.launcher import Launcher

LAUNCHER = Path(native.__file__).with_name("launcher")
FIELDS = {
    ("Object", "PyObject"): {"type": "ob_type"},
    ("Descr", "PyArray_Descr"): {"scalar_type": "typeobj", "byte_order": "byteorder", "item_size": "elsize"},
    ("Array", "PyArrayObject_fields"): {"rank": "nd", "shape": "dimensions"}
    | {name: name for name in ("data", "strides", "base", "descr", "flags")},
    ("Method", "PyMethodDef"): {
        "name": "ml_name",
        "function": "ml_meth",
        "flags": "ml_flags",
        "doc": "ml_doc",
    },
}


def test_the_hand_declared_layouts_are_those_of_the_real_headers(tmp_path):
    include = Path(sysconfig.get_path("include"))
    if not (include / "Python.h").exists():
        pytest.skip("Python's headers are not installed")
    ours = (LAUNCHER / "python.h").read_text()
    checks = [
        f"__builtin_offsetof(ours::{mine}, {field}) == __builtin_offsetof({real}, {other})"
        for (mine, real), fields in FIELDS.items()
        for field, other in fields.items()
    ]
    checks += ["sizeof(ours::Object) == sizeof(PyObject)", "ours::WRITEABLE == NPY_ARRAY_WRITEABLE"]
    checks += ["ours::FASTCALL == METH_FASTCALL", "ours::KEYWORDS == METH_KEYWORDS"]
    declarations = ours[ours.index("using i64") : ours.index('extern "C"')]
    source = tmp_path / "check.cpp"
    source.write_text(
        "#define NPY_TARGET_VERSION NPY_2_0_API_VERSION\n"
        f"#include <Python.h>\n#include <numpy/ndarraytypes.h>\nnamespace ours {{\n{declarations}}}\n"
        + "".join(f"static_assert({check});\n" for check in checks)
    )
    flags = [
        "-std=c++17",
        "-w",
        "-c",
        f"-DOK_OBJECT_BYTES={object.__basicsize__}",
        "-o",
        tmp_path / "check.o",
    ]
    command = [*compiler.require().command, *flags, f"-I{include}", f"-I{np.get_include()}", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    api = Path(np.get_include(), "numpy", "__multiarray_api.h").read_text()
    names = ["PyArray_Type", "PyArray_NewFromDescr", "PyDataMem_SetHandler"]
    slots = [re.search(rf"#define {name} .*?PyArray_API\[(\d+)\]", api, re.DOTALL)[1] for name in names]
    assert re.findall(r"table\[(\d+)\]", ours) == slots


def test_a_struct_that_differs_from_pythons_does_not_compile(monkeypatch):
    monkeypatch.setattr(structs.Step, "_fields", structs.Step._fields[::-1])
    with pytest.raises(CompileError, match=r"as structs\.py packs them"):
        native.library()


def test_an_unknown_array_layout_is_refused_at_start_up(monkeypatch):
    launcher = native.load()
    monkeypatch.setattr(structs, "pack", lambda *records, pack=structs.pack: pack([0], *records[1:]))
    with pytest.raises(CompileError, match="does not know how NumPy"):
        native._check_layouts(launcher)


def test_python_with_the_gil_off_is_refused_by_name():
    code = "import sys; sys.abiflags, sys._is_gil_enabled = 't', lambda: False; check()"
    assert "free-threaded Python with the GIL off" in scripts.run(code, status=1)[1]


def test_a_repeated_call_finds_pythons_plan_without_python(monkeypatch):
    x, out = np.ones((3, 1, 5), np.float32), np.empty((3, 1, 5), np.float32)

    def calls():
        ok.mul(x, 2, out=out), ok.softmax(x, axis=0, dtype=np.float64), ok.sum(x, (0, 2), keepdims=True)
        return ok.grad(lambda x: ok.mse_loss(ok.layer_norm(x) + x, 1.0))(x)

    first = calls()
    monkeypatch.delattr(Launcher, "_describe")
    np.testing.assert_array_equal(calls(), first)
