"""A shortcut for Idefics3's kind of processor, with the same pixels as the long way."""

from collections.abc import Sequence
from typing import Any

from PIL.Image import Image

from mlx_weft.prompts.adjusting import adjusted


def resized_for_one_tile(processor: Any, images: Sequence[Image]) -> tuple[Any, Sequence[Image]]:
    return processor, images
