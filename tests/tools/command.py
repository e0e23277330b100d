"""The `weft` command, run as a user runs it."""

import subprocess
import sys

WEFT = (sys.executable, "-c", "from mlx_weft.cli import main; main()")


def weft(*arguments) -> subprocess.CompletedProcess:
    return subprocess.run([*WEFT, *map(str, arguments)], capture_output=True, text=True)
