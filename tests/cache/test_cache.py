"""The kernel cache gives the right kernel, or a clear error, whatever has happened to it."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading

import pytest

import scripts
from opkiln_runtime.core.backends.cpu import compiler, processor
from opkiln_runtime.core.cache import folder as cache_folder
from opkiln_runtime.core.cache import store as cache
from opkiln_tool.cli import main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_private", None)
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that several processes, each with several threads, met while it was empty."""
    folder = tmp_path_factory.mktemp("filled") / "missing" / "cache"
    code = """
        from concurrent.futures import ThreadPoolExecutor
        for future in [ThreadPoolExecutor().submit(check) for _ in range(3)]:
            future.result()
    """
    for process in [scripts.start(code, OPKILN_CACHE_DIR=folder) for _ in range(3)]:
        assert scripts.finish(process) == ("", "")
    return folder


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def fetch(key="key", made_by="g++", content=b"kernel"):
    return cache.fetch("op", [key], made_by, ".so", lambda: content)


def fake_compiler(folder, body):
    path = folder / "c++"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_only_what_a_call_needs_is_compiled(filled):
    assert [path.parent.name.rpartition("-")[0] for path in files(filled)] == ["launcher", "relu-forward"]


def test_the_folder_is_private_to_its_user(filled):
    assert stat.S_IMODE(filled.stat().st_mode) == 0o700


def test_a_filled_cache_runs_with_no_compiler_and_is_not_written(filled):
    before = [(path, path.stat().st_mtime_ns) for path in files(filled)]
    assert scripts.run("check()", OPKILN_CACHE_DIR=filled, CXX="no-such-compiler") == ("", "")
    assert [(path, path.stat().st_mtime_ns) for path in files(filled)] == before


def test_with_no_compiler_the_error_names_the_extra(filled):
    code = "import sys; sys.modules['ziglang'] = None; check(); ok.tanh(1.0)"
    _, errors = scripts.run(code, status=1, OPKILN_CACHE_DIR=filled, CXX=None, PATH="")
    assert "needs a C++ compiler" in errors
    assert "[cc]" in errors


def test_damaged_entries_are_rebuilt_and_never_loaded(filled, folder):
    shutil.copytree(filled, folder)
    launcher, kernel = files(folder)
    whole = [launcher.read_bytes(), kernel.read_bytes()]
    launcher.write_bytes(whole[0][:5000])
    kernel.write_bytes(whole[1][:4200] + bytes(64) + whole[1][4264:])
    assert kernel.read_bytes() != whole[1]
    scripts.run("check()")
    assert [path.read_bytes() for path in files(folder)] == whole


def test_another_processor_gets_its_own_kernel(filled, folder):
    others = processor.supported()[1:]
    if not others:
        pytest.skip("this processor has one instruction set")
    shutil.copytree(filled, folder)
    scripts.run("check()", OPKILN_CPU_ISA=others[-1].name)
    assert len(list(folder.glob("relu-*"))) == 2


def test_a_process_killed_while_compiling_leaves_nothing(folder, tmp_path):
    real = " ".join(compiler.require().command)
    killer = fake_compiler(tmp_path, f'[ "$1" = --version ] && exec {real} --version; kill -9 $PPID')
    scripts.run("check()", status=-signal.SIGKILL, CXX=killer, TMPDIR=tmp_path)
    assert not folder.exists()


def test_a_failing_compiler_is_quoted(folder, tmp_path):
    _, errors = scripts.run(
        "check()", status=1, CXX=fake_compiler(tmp_path, "echo out of licences >&2; exit 3")
    )
    assert "CompileError" in errors
    assert "out of licences" in errors


def test_an_entry_is_tied_to_its_key_and_its_compiler(folder):
    fetch(content=b"first")
    assert fetch(content=b"unused").read_bytes() == b"first"
    assert fetch(key="other", content=b"second").read_bytes() == b"second"
    assert fetch(made_by="clang", content=b"third").read_bytes() == b"third"
    assert fetch(key="other", made_by=None, content=b"unused").read_bytes() == b"second"


def test_a_changed_source_flag_or_header_is_compiled_anew(folder, tmp_path, monkeypatch):
    source = tmp_path / "kernel.cpp"
    source.write_text("int one;")
    paths = {compiler.library("op", source, []), compiler.library("op", source, [])}
    paths.add(compiler.library("op", source, ["-O1"]))
    source.write_text("int two;")
    paths.add(compiler.library("op", source, []))
    monkeypatch.setattr("opkiln_runtime.core.backends.headers.digest", lambda target: "of another version")
    paths.add(compiler.library("op", source, []))
    assert len(paths) == 4


def test_a_full_disk_leaves_no_half_entry(folder, monkeypatch):
    real = os.open

    def full(path, *arguments):
        if str(path).startswith(str(folder)):
            os.close(real(path, *arguments))
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *arguments)

    monkeypatch.setattr(os, "open", full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert fetch().read_bytes() == b"kernel"
    assert files(folder) == []


def test_a_folder_that_cannot_be_written_gives_one_warning(tmp_path):
    (tmp_path / "file").touch()
    _, errors = scripts.run("check()", OPKILN_CACHE_DIR=tmp_path / "file" / "cache", TMPDIR=tmp_path)
    assert errors.count("compiles its kernels privately") == 1
    assert files(tmp_path) == [tmp_path / "file"]


def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    fetch(content=b"planted")
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert fetch(content=b"ours").read_bytes() == b"ours"


def test_the_longest_unused_entries_go_at_the_cap(folder, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_MB", "1")
    paths = []
    for number in range(12):
        paths.append(fetch(key=str(number), content=bytes(200_000)))
        os.utime(paths[-1], (number, number))
        assert sum(file.size for file in cache_folder.contents()) <= 1 << 20
    assert [path.exists() for path in (paths[0], *paths[-3:])] == [False, True, True, True]


def test_the_command_shows_the_cache_and_clears_only_kernels(folder, capsys):
    own = [folder / "notes.txt", fetch().parent / "notes.txt"]
    for path in own:
        path.write_text("mine")
    assert main(["cache", "list"]) == 0
    assert capsys.readouterr().out.startswith(f"op.so: 1 variant\n{folder}: 1 kernels")
    assert main(["cache", "clear"]) == 0
    assert files(folder) == sorted(own)


def test_a_platform_that_cannot_work_says_so(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(cache.CompileError, match="use WSL"):
        processor.supported()


def test_the_import_gets_as_far_as_saying_so_where_there_is_no_fork():
    program = "import os, random, threading; del os.register_at_fork; import opkiln"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.mark.parametrize("chosen", [None, "~/kernels"])
def test_a_user_with_no_home_compiles_privately(folder, monkeypatch, tmp_path, chosen):
    for name in ("HOME", "XDG_CACHE_HOME", "OPKILN_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    if chosen:
        monkeypatch.setenv("OPKILN_CACHE_DIR", chosen)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(RuntimeWarning, match="no such home folder.*set OPKILN_CACHE_DIR"):
        path = fetch()
    assert fetch(content=b"built again") == path and path.read_bytes() == b"kernel"
    assert main(["cache"]) == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("is_terminal", "is_slow"), [(True, True), (True, False), (False, True)])
def test_only_a_terminal_is_told_and_only_of_a_slow_compile(
    folder, monkeypatch, capsys, is_terminal, is_slow
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(cache, "_QUIET_SECONDS", 0 if is_slow else 3600)
    before = set(threading.enumerate())

    def wait_for_the_timer():
        for thread in set(threading.enumerate()) - before:
            thread.join()
        return b"kernel"

    cache.fetch("op", [], "g++", ".so", wait_for_the_timer if is_slow else lambda: b"kernel")
    wait_for_the_timer()
    notice = "opkiln: compiling the kernel op, which will then be cached\n"
    assert capsys.readouterr().err == (notice if is_terminal and is_slow else "")
