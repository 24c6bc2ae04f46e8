"""Run a script on the stand-in GPU: python tests/support/cuda_on_host/run.py SCRIPT [ARGS...]

Compiled code is kept in $CUDA_ON_HOST_CACHE, or else in the user's cache folder.
$CUDA_ON_HOST_ARCH is sm_75, sm_90 (the default) or sm_120.
"""

import os
import runpy
import sys
from pathlib import Path


def default_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("opkiln-stand-in")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    script = Path(sys.argv[1])
    if not script.exists():
        sys.exit(f"{script}: no such file")

    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import cuda_on_host

    folder = os.environ.get("CUDA_ON_HOST_CACHE") or default_folder()
    cuda_on_host.install(Path(folder))

    # The script gets the path and arguments that it would have had from `python SCRIPT`.
    here = Path(__file__).resolve().parent
    sys.path[:] = [str(script.resolve().parent), *(entry for entry in sys.path[1:] if Path(entry) != here)]
    del sys.argv[0]
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
