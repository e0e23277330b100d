"""The `weft` command, run as a user runs it."""

import subprocess

from tests.support.serving import WEFT

KEY = "sesame"


def weft(*arguments, cwd=None) -> subprocess.CompletedProcess:
    return subprocess.run([*WEFT, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
