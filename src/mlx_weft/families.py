"""What sets each model family apart.

The tests hold each listed family to its makers' logits. One that is not listed gets the defaults,
and a longer check at load. Corrections that need code are in `models/quirks`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    # In which layers the placeholder tokens of one image attend to each other both ways.
    two_way_media: Literal["none", "sliding", "all"] = "none"
    # `pixel_values` is [1, tiles, 3, height, width], and each tile is encoded alone.
    splits_into_tiles: bool = False
    takes_video: bool = False
    # A clip is a row of one-tile images, each with its time.
    video_as_frames: bool = False
    # Transformers' processor class, where it must be used in place of mlx-vlm's.
    processor: str | None = None
    # mlx-vlm's processor misses the pixel budget where transformers 5 saves it, in `size`.
    ignores_size: bool = False
    # A pattern for the special tokens that a user may type: a page reader's commands.
    task_tokens: str = ""
    # The context length that the family's configs leave unsaid.
    context_length: int = 4096
    # Why media cannot join a packed step, if that is known without a check.
    unpackable: str | None = None


QWEN = Family(takes_video=True)
GEMMA4 = Family(two_way_media="sliding", takes_video=True)
IDEFICS = Family(splits_into_tiles=True, processor="Idefics3Processor")

FAMILIES: Mapping[str, Family] = MappingProxyType(
    {
        "deepseekocr": Family(task_tokens=r"<\|/?(grounding|ref|det)\|>"),
        "gemma3": Family(two_way_media="all", context_length=131072, processor="Gemma3Processor"),
        "gemma3_text": Family(context_length=32768),
        "gemma4": GEMMA4,
        "gemma4_text": Family(),
        "gemma4_unified": GEMMA4,
        "glm_ocr": Family(),
        "idefics3": replace(
            IDEFICS, task_tokens=r"<loc_\d+>|<loc_|<(formula|code|chart|otsl|doctag)>"
        ),
        "lfm2_vl": Family(),
        "llama": Family(),
        "llava": Family(),
        "mistral3": Family(),
        "mllama": Family(unpackable="its language model reads images through cross-attention"),
        "paddleocr_vl": Family(ignores_size=True),
        "pixtral": Family(),
        "qwen2": Family(),
        "qwen2_5_vl": QWEN,
        "qwen2_vl": QWEN,
        "qwen3": Family(),
        "qwen3_5": QWEN,
        "qwen3_5_moe": QWEN,
        "qwen3_5_text": Family(),
        "qwen3_moe": Family(),
        "qwen3_vl": QWEN,
        "qwen3_vl_moe": QWEN,
        "smolvlm": replace(IDEFICS, takes_video=True, video_as_frames=True),
    }
)


def model_type_of(config: Mapping[str, Any]) -> str:
    """mlx-vlm's name for the family. Two are published under the type of an older one."""
    vision = config.get("vision_config") or {}
    if config["model_type"] == "llava" and vision.get("model_type") == "pixtral":
        return "pixtral"
    if "DeepseekOCRForCausalLM" in (config.get("architectures") or ()):
        return "deepseekocr"
    return str(config["model_type"]).lower().replace("-", "_")


def family_of(model_type: str, config: Mapping[str, Any]) -> Family:
    family = FAMILIES.get(model_type, Family())
    text = config.get("text_config") or {}
    # The small Gemma 4 models read images causally, and the large ones do not.
    if family is GEMMA4 and text.get("use_bidirectional_attention") != "vision":
        return replace(family, two_way_media="none")
    return family
