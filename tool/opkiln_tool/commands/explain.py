"""show an op's derived backward, what the tape saves, its passes and traffic, and where its sources are"""

import argparse
import importlib.util
from pathlib import Path

from . import OK, CommandError


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="OP", help="an op or an optimiser")
    parser.add_argument(
        "--schema", type=Path, metavar="SCHEMA", help="the schema that has it (default: the built-in one)"
    )


def run(arguments: argparse.Namespace) -> int:
    from ..emit.kernels import TARGETS
    from ..explain import explain_op, explain_optimizer
    from ..generate import analyse_schema
    from ..schema.problems import suggestion
    from ..schema.validate import data_file

    name = arguments.name
    analysed = analyse_schema(arguments.schema or data_file("ml_training.json"))
    schema = analysed.schema
    if name in analysed.ops:
        lines = explain_op(analysed.ops[name])
    elif name in analysed.optimizers:
        lines = explain_optimizer(analysed.optimizers[name])
    else:
        hint = suggestion(name, [*schema.ops, *schema.optimizers])
        if not hint and not arguments.schema:
            hint = "; for one of your own, give --schema"
        raise CommandError(f'{arguments.schema or "opkiln"} has no op or optimiser "{name}"{hint}')

    entry = schema.ops.get(name) or schema.optimizers[name]
    module = f"{schema.package}.optim" if name in schema.optimizers else schema.package
    print(f"{module}.{name}", *entry.doc.splitlines()[:1], sep=": ")
    print(*lines, sep="\n")
    folder = _folder(schema.package, name)
    print("\nSources:" if folder else "\nSources, in the folder given to `opkiln generate --out`:")
    files = [f"_ops/{name}.py", *(f"_{target}/{name}.{suffix}" for target, suffix in TARGETS.items())]
    folder = folder or Path(*schema.package.split("."))
    print(f"  {entry.location}", *(f"  {folder / file}" for file in files), sep="\n")
    return OK


def _folder(package: str, name: str) -> Path | None:
    """Where the package with this op is, if it is installed or in one of the usual places."""
    top, *inner = package.split(".")
    spec = importlib.util.find_spec(top)  # a dotted name would run the library that holds the package
    installed = spec.submodule_search_locations if spec else None
    tops = [*(installed or ()), *(Path(out, top) for out in ("src", "generated", "."))]
    folders = (Path(folder, *inner) for folder in tops)
    return next((folder for folder in folders if (folder / "_ops" / f"{name}.py").is_file()), None)
