"""Tokens in, tokens out: the scheduler, the step loop, the caches and sampling."""

from mlx_weft.engine.engine import Engine
from mlx_weft.engine.memory import SharedMemory, budget_bytes, device_memory

__all__ = ["Engine", "SharedMemory", "budget_bytes", "device_memory"]
