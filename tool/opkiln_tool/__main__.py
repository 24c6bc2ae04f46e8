"""`python -m opkiln_tool` is the `opkiln` command."""

import sys

from .cli import main

sys.exit(main())
