"""`nox` runs every check that CI runs. `nox --list` shows the slower sessions."""

import nox

nox.options.sessions = ["check"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

CHECKERS = ["ruff==0.17.8", "mypy==2.5.0", "types-jsonschema", "types-PyYAML", "types-tqdm"]
PEERS = ["torch==2.13.0", "transformers", "peft", "accelerate", "onnx", "onnxscript"]
OLDEST = ["numpy==2.0.0", "ml_dtypes==0.5.0", "jinja2==3.1.0", "jsonschema==4.18.0", "mpmath==1.3.0"]


def install(session: nox.Session, *more: str) -> None:
    session.install("-q", "-e", ".[test]")
    # On its own, because PyTorch's CUDA builds ask for other CUDA bindings than the stand-in GPU's.
    session.install("-q", *PEERS, *more)


def pytest(session: nox.Session, *arguments: str) -> None:
    # Workers fill the cores, and a BLAS or PyTorch thread that waits for a core stalls its whole call.
    environment = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OPKILN_NUM_THREADS": "2"}
    session.run("pytest", "-n", "auto", "--maxprocesses", "8", *arguments, *session.posargs, env=environment)


@nox.session
def check(session: nox.Session) -> None:
    """Lint, types, the generated package and the tests."""
    install(session, *CHECKERS)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("opkiln", "generate", "--check")
    pytest(session)


@nox.session
def generate(session: nox.Session) -> None:
    """Regenerate the built-in package and the op reference."""
    session.install("-q", "-e", ".[plot]")
    session.run("opkiln", "generate")
    session.run("python", "tool/write_op_reference.py")


@nox.session
def generate_check(session: nox.Session) -> None:
    """Fail if generated/ is stale, lacks a file or has an orphan."""
    session.install("-q", "-e", ".")
    session.run("opkiln", "generate", "--check")


@nox.session
def verify(session: nox.Session) -> None:
    """Run every built-in op against its formula in high precision."""
    session.install("-q", "-e", ".[plot]")
    session.run("opkiln", "verify", *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """Every dtype, huge arrays, sanitizers and cross-compilers."""
    install(session)
    pytest(session, "-m", "slow", "-k", "not (distilgpt2 or test_install or test_machine_code)")


@nox.session
def machine_code(session: nox.Session) -> None:
    """Compile every CUDA kernel for sm_75, sm_90 and sm_120, and check its sm_90 machine code."""
    session.install("-q", "-e", ".[test]")
    pytest(session, "-m", "slow", "tests/cuda/test_machine_code.py")


@nox.session
def distilgpt2(session: nox.Session) -> None:
    """Compare GPT-2 on opkiln with transformers on PyTorch, with weights from Hugging Face."""
    install(session)
    session.run("pytest", "-m", "slow", "-k", "distilgpt2", *session.posargs)


@nox.session(python=["3.11", "3.12", "3.13"])
def installs(session: nox.Session) -> None:
    """Install from a wheel, an sdist and a git URL, and train with a user's package."""
    session.install("-q", "-e", ".", "build", "pytest")
    session.run("pytest", "-m", "slow", "tests/project/test_install.py", *session.posargs)


@nox.session(python="3.11")
def oldest(session: nox.Session) -> None:
    """The CPU tests on the oldest libraries that pyproject.toml allows."""
    session.install("-q", "-e", ".", *OLDEST, "hypothesis", "pytest", "pytest-xdist", "scipy")
    folders = "cache cpu dispatch autograd tensor transforms tool formulas formats".split()  # noqa: SIM905
    pytest(session, "-k", "not cuda", *(f"tests/{folder}" for folder in folders))


@nox.session
def benchmark(session: nox.Session) -> None:
    """Time the CPU kernels beside PyTorch and JAX. Arguments go to benchmarks/cpu."""
    session.install("-q", "-e", ".[demo,gpt2,plot]", *PEERS, "jax", "autograd")
    session.run("python", "benchmarks/cpu", *session.posargs)
