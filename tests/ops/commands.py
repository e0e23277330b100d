import sys
from pathlib import Path

BIN = Path(sys.executable).parent
WEFT = str(BIN / "weft")
ROOT = Path(__file__).parents[2]
