import pytest

from tests.support.serving import ONE_TILE, SMOLVLM, running_server


@pytest.fixture(scope="session")
def server():
    """The real `weft serve` with SmolVLM, one tile an image. Tests share it, and its caches."""
    with running_server(SMOLVLM, "--mllm", "--continuous-batching", *ONE_TILE) as server:
        yield server
