"""Comparisons of arrays, for results that differ only in their rounding."""

import io

import mlx.core as mx
import numpy as np

FLOATS = [mx.bfloat16, mx.float16, mx.float32]
TOLERANCE = {mx.bfloat16: 2e-2, mx.float16: 3e-3, mx.float32: 2e-5}


def normal(*shape, dtype=mx.float32, scale=1.0):
    """Follows `mx.random.seed`, but NumPy draws far faster than MLX does on a CPU."""
    seed = mx.random.randint(0, 1 << 30).item()
    numbers = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return mx.array(numbers * scale).astype(dtype)


def floats(array):
    return np.array(array.astype(mx.float32))


def assert_close(ours, exact, tolerance):
    """No number is further off than this share of the largest."""
    assert ours.shape == exact.shape
    ours, exact = floats(ours), floats(exact)
    assert np.abs(ours - exact).max() <= tolerance * np.abs(exact).max()


def assert_same(ours, other):
    np.testing.assert_array_equal(floats(ours), floats(other))


def operations(array):
    """The names of the operations that would compute it."""
    dot = io.StringIO()
    mx.export_to_dot(dot, array)
    return {line.split('"')[1] for line in dot.getvalue().splitlines() if "rectangle" in line}
