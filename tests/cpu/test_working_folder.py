"""Asking a compiler for its version leaves the user's files alone."""

from pathlib import Path

import pytest

import scripts


def test_zig_for_macos_does_not_empty_an_object_file(tmp_path):
    zig = Path(pytest.importorskip("ziglang").__file__).with_name("zig")
    (tmp_path / "a.o").write_text("the user's")
    code = f"""
        import os
        from opkiln_runtime.core.backends.cpu import compiler
        os.chdir({str(tmp_path)!r})
        print(compiler.version())
    """
    assert "clang" in scripts.run(code, CXX=f"'{zig}' cc -target aarch64-macos")[0]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.o": "the user's"}
