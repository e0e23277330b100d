import sys

import pytest


def skip_the_rest_on_metal() -> None:
    """Goes before a check that an answer is the same, word for word, in a batch and alone."""
    if sys.platform == "darwin":
        pytest.skip("On Metal, rounding depends on the batch's shape, so the text may differ.")
