"""A Python that has only what a bare GPU machine has, linked from this one's packages."""

import sys
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# By the start of their names. CUDA's own wheels stand for the toolkit.
WANTED = ("cupy", "cuda-bindings", "nvidia-", "numpy", "torch")
ABSENT = {"hypothesis", "jinja2", "jsonschema", "ml-dtypes", "mpmath", "pyyaml", "scipy"}


def make(folder, absent=ABSENT):
    """Gives the interpreter. It lacks the absent packages even where a wanted one asks for them."""
    installed = {canonicalize_name(found.name): found for found in metadata.distributions()}
    pending, chosen = ["pytest", *(name for name in installed if name.startswith(WANTED))], set()
    while pending:
        name = pending.pop()
        if name in installed and name not in chosen | absent:
            chosen.add(name)
            needs = map(Requirement, installed[name].requires or ())
            pending += [canonicalize_name(n.name) for n in needs if not n.marker or n.marker.evaluate()]

    venv.create(folder, symlinks=True)
    packages = Path(folder, "lib", "python{}.{}".format(*sys.version_info), "site-packages")
    for found in map(installed.get, chosen):
        for top in {line.partition(",")[0].partition("/")[0] for line in found.read_text("RECORD").split()}:
            if top not in ("..", "__pycache__") and not (packages / top).is_symlink():
                (packages / top).symlink_to(found.locate_file(top))
    return Path(folder, "bin", "python")
