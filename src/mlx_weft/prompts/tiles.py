"""A quicker way to the pixels of Idefics3's kind of processor.

That processor first scales every image to 2048 pixels a side, even to make one tile of 512, and
copies it to NumPy and back at each step. Here the same resizes are done without the copies.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL.Image import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size


def prescale(processor: Any, images: Sequence[Image]) -> tuple[Any, Sequence[Image]]:
    """Scaled images, and a copy of the processor that will not scale them again."""
    settings = processor.image_processor
    if not settings.do_resize or not settings.size.longest_edge:
        return processor, images
    processor = copy.copy(processor)
    processor.image_processor = copy.copy(settings)
    processor.image_processor.do_resize = False
    return processor, [_scaled(image, settings) for image in images]


def _scaled(image: Image, settings: Any) -> Image:
    shaped = np.broadcast_to(0, (image.height, image.width))
    height, width = get_resize_output_image_size(shaped, settings.size.longest_edge)
    image = image.resize((width, height), settings.resample)
    if settings.do_image_splitting:
        return image
    side = settings.max_image_size["longest_edge"]
    return image.resize((side, side), settings.resample)
