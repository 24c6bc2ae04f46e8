"""tool/check_gpu passes only what has run and was right."""

import os
import re
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

import bare_python
from check_gpu import stages
from check_gpu.runs import Finished, Runner
from check_gpu.stages import Settings, Verdict

ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path):
    """Makes a runner for a folder with one module of tests."""

    def make(tests, seconds=120, **environment):
        header = "import os, time, pytest\nfrom pytest import mark\n"
        header += "pytestmark = [mark.cuda, mark.gpu_verdict, mark.launch_strategy]\n"
        (tmp_path / "test_some.py").write_text(header + textwrap.dedent(tests))
        variables = {"PYTHONPATH": str(ROOT / "tool"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **environment}
        return Runner(tmp_path, variables, tmp_path / "log", seconds)

    return make


def test_workers_run_each_test_once(project):
    runner = project("""
        @pytest.mark.parametrize("n", range(20))
        def test_one(n, record_property):
            open(f"ran-{n}", "x").close()
            record_property("square", n * n)

        def test_two():
            pytest.importorskip("no_such_package")
    """)
    (outcome,) = stages.tests(runner, Settings(jobs=2))
    assert (outcome.verdict, outcome.summary) == (Verdict.PASSED, "20 passed, 1 skipped")
    assert "| 1 | needs no_such_package |" in outcome.details and "| square | 361 |" in outcome.details


LOSES_ITS_CONTEXT = """
    import sys, types

    def synchronise():
        raise OSError

    def test_a():
        runtime = types.SimpleNamespace(deviceSynchronize=synchronise, CUDARuntimeError=OSError)
        sys.modules["cupy"] = types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime))
        assert False

    def test_b():
        assert "cupy" not in sys.modules
"""


@pytest.mark.parametrize(
    ("tests", "verdict", "summary"),
    [
        ("def test_a(): pytest.skip('no')", Verdict.INCOMPLETE, "1 skipped"),
        ("", Verdict.INCOMPLETE, "no test ran"),
        ("import no_such_package", Verdict.FAILED, "1 failed"),
        (LOSES_ITS_CONTEXT, Verdict.FAILED, "1 passed, 1 failed"),
        (
            "def test_a(): os._exit(9)\ndef test_b(): pass\ndef test_c(): pass",
            Verdict.FAILED,
            "1 passed, 1 failed, 1 unfinished",
        ),
        (
            "def test_a(): __import__('atexit').register(os._exit, 9)",
            Verdict.FAILED,
            "1 passed; a process ended with status 9",
        ),
    ],
    ids=["all skipped", "none", "not collected", "a lost context", "a crash", "a crash at exit"],
)
def test_what_did_not_run_has_not_passed(project, tests, verdict, summary):
    (outcome,) = stages.tests(project(tests), Settings(jobs=1))
    assert (outcome.verdict, outcome.summary) == (verdict, summary)


def test_a_stage_that_runs_out_of_time_is_ended_and_has_not_passed(project):
    (outcome,) = stages.tests(project("def test_a(): time.sleep(600)", seconds=1), Settings(jobs=1))
    assert outcome.verdict is Verdict.INCOMPLETE and outcome.summary.endswith("out of time")


def test_a_missing_sanitizer_has_not_passed(project, tmp_path):
    (outcome,) = stages.sanitizer(project("", PATH="", CUDA_HOME=str(tmp_path)), Settings(jobs=1))
    assert outcome.verdict is Verdict.INCOMPLETE and outcome.summary.startswith("not run")


def test_each_sanitizer_passes_only_on_its_own_clean_report(project, tmp_path):
    program = tmp_path / "compute-sanitizer"
    program.write_text(
        textwrap.dedent("""\
            #!/bin/sh
            tool=$2; shift 2
            while [ "${1#--}" != "$1" ]; do shift; done
            "$@"
            case $tool in
              memcheck) echo "========= ERROR SUMMARY: 0 errors";;
              racecheck) echo "========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)";;
              synccheck) printf "=== Error: Device not supported\\n=== ERROR SUMMARY: 1 error";;
            esac
        """)
    )
    program.chmod(0o755)
    tests = "import conftest\ndef test_the_pool_is_off(): assert conftest.allocators == [None]"
    (tmp_path / "conftest.py").write_text(
        textwrap.dedent("""
            from types import SimpleNamespace as Some
            import pytest

            allocators = []

            @pytest.fixture(scope="session")
            def cuda():
                return Some(xp=Some(cuda=Some(set_allocator=allocators.append)))
        """)
    )
    outcomes = stages.sanitizer(project(tests, PATH=str(tmp_path)), Settings(jobs=1))
    assert {outcome.check: outcome.verdict for outcome in outcomes} == {
        "memcheck": Verdict.PASSED,
        "racecheck": Verdict.FAILED,
        "synccheck": Verdict.INCOMPLETE,
        "initcheck": Verdict.INCOMPLETE,
    }


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("Error: Race reported between Write access at opkiln_f+0x100", Verdict.FAILED),
        ("Warning: Race reported between Read access at opkiln_f+0x100", Verdict.FAILED),
        ("Invalid __global__ read of size 4 bytes", Verdict.FAILED),
        ("Uninitialized __global__ memory read of size 4 bytes", Verdict.FAILED),
        ("Barrier error detected. Divergent thread(s) in warp", Verdict.FAILED),
        ("Error: process didn't terminate successfully", Verdict.INCOMPLETE),
    ],
)
def test_a_fault_counts_though_its_sanitizer_runs_out_of_time(project, tmp_path, monkeypatch, line, verdict):
    (tmp_path / "compute-sanitizer").touch(0o755)
    runner = project("", PATH=str(tmp_path))
    report = f"========= COMPUTE-SANITIZER\n..========= {line}\n"
    monkeypatch.setattr(runner, "run", lambda _: Finished(None, report, ""))
    assert {outcome.verdict for outcome in stages.sanitizer(runner, Settings(jobs=1))} == {verdict}


def test_the_slow_stage_has_the_cuda_tests_that_the_verdict_leaves_out(project, tmp_path):
    runner = project("def test_chosen(): assert False")
    (tmp_path / "test_more.py").write_text(
        "from pytest import mark\n@mark.cuda\ndef test_a(): pass\n@mark.cuda\n@mark.slow\ndef test_b(): pass"
    )
    assert [outcome.summary for outcome in stages.slow(runner, Settings(jobs=1))] == ["2 passed"]


@pytest.mark.parametrize(
    ("status", "remark", "verdict"),
    [
        (0, "behind PyTorch", Verdict.PASSED),
        (0, None, Verdict.INCOMPLETE),
        (3, "behind no peer", Verdict.INCOMPLETE),
        (None, "behind no peer", Verdict.INCOMPLETE),
        (None, "WRONG: opkiln", Verdict.FAILED),
        (-11, "behind no peer", Verdict.FAILED),
    ],
)
def test_the_benchmark_passes_on_right_values_at_any_speed(project, monkeypatch, status, remark, verdict):
    runner, row = project(""), f"| relu forward | 5 | 6 | 83% | {remark} |" if remark else ""
    monkeypatch.setattr(runner, "run", lambda _: Finished(status, row, ""))
    assert [outcome.verdict for outcome in stages.benchmark(runner, Settings(jobs=1))] == [verdict]


def test_with_no_gpu_nothing_runs_and_nothing_passes(tmp_path):
    command = [sys.executable, ROOT / "tool/check_gpu", tmp_path]
    done = subprocess.run(
        command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 3, done.stderr
    assert done.stdout.count("| not run |") == 4 and "**INCOMPLETE** on no GPU" in done.stdout
    assert (tmp_path / "verdict.md").read_text() == done.stdout


# Their references are written in mpmath, or they test YAML itself.
NEED_MORE = {"test_formula_language", "test_random_formulas", "test_special_functions", "test_textbook"}
NEED_MORE |= {"test_draws", "test_parts", "test_positions", "test_random_parts", "test_result_dtypes"}
NEED_MORE |= {"test_gather", "test_generated_text", "test_torch_fuse_interop", "test_verify_language"}
# Their schemas are in YAML. transformers brings that.
NEED_MORE |= {"test_recurrences", "test_random_recurrences"}
NEED_MORE |= {"test_recurrence_commands", "test_recurrence_targets"}
NEED_MORE |= {"test_numpy_functions"}  # SciPy's are among them
# They need transformers.
NEED_MORE |= {
    f"test_torch_patch_{name}" for name in ("families", "fsdp", "heads", "language_models", "mixers")
}
NEED_MORE |= {"test_torch_fuse_transformers"}
# Of precision, the bridge, the optimisers and the benchmark.
SAMPLE = ["within_the_limits and (gelu and none and float32 and not geglu)", "follow_pytorchs_stream"]
SAMPLE += ["test_a_clipped_step_reaches", "test_the_command_prints_its_tables"]


def on_a_bare_machine(folder, *arguments, absent=bare_python.ABSENT):
    pytest.importorskip("torch")
    selection = " or ".join(f"({part})" for part in SAMPLE)
    command = [bare_python.make(folder / "python", absent), ROOT / "tool/check_gpu", folder / "logs"]
    command += ["--stand-in", "--jobs", "1", "-k", selection, *arguments]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert done.returncode == 3, done.stdout + done.stderr + (folder / "logs/tests.log").read_text()
    return done.stdout


@pytest.mark.skipif(not find_spec("cupy"), reason="CuPy is not installed")
def test_the_tests_need_only_cupy_pytorch_and_pytest(tmp_path):
    verdict = on_a_bare_machine(tmp_path, "--stage", "tests")
    assert f"| tests | passed | {len(SAMPLE)} passed" in verdict
    assert set(re.findall(r"(\w+)\.py` \| needs", verdict)) <= NEED_MORE


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("cupy"), reason="CuPy is not installed")
def test_every_stage_runs_through_on_the_stand_in(tmp_path):
    absent = bare_python.ABSENT - {"jinja2", "mpmath"}  # PyTorch brings these, and needs them
    limits = ["--benchmark-seconds", "600", "--training-seconds", "600"]
    verdict = on_a_bare_machine(tmp_path, *limits, absent=absent)
    assert "| tests | passed |" in verdict and "| sanitizer | incomplete | not run" in verdict
    assert "| benchmark | incomplete | 53 of 53 rows right" in verdict
    assert "| training | incomplete | 5 of 5 rows right" in verdict
