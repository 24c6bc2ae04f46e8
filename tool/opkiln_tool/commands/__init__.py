"""One module for each subcommand. Its docstring is its line of help.

`declare(parser)` adds its arguments, and `run(arguments)` gives its exit status. `run` imports what it needs
itself, so that `--help` is quick and `generate` works while the generated package is missing or broken.
"""

from pathlib import Path

OK = 0
CHECK_FAILED = 1
BAD_INPUT = 2

DEFAULT_SCHEMA = Path("schema/ml_training.json")


class CommandError(Exception):
    """A call that cannot be carried out. Its message is all that the user sees."""
