"""The Python API. What `mlx_weft` exports from here is a promise to users."""

from mlx_weft.api.answer import Answer
from mlx_weft.api.arguments import Message
from mlx_weft.api.model import Model

__all__ = ["Answer", "Message", "Model"]
