"""Configs, respelled so that mlx-vlm reads what they mean."""

import copy
from typing import Any

from mlx_weft.checkpoint import Checkpoint, text_config


def corrected_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = copy.deepcopy(checkpoint.config)
    _spell_out_rope(text_config(config))
    return config


def _spell_out_rope(config: dict[str, Any]) -> None:
    """Transformers 5 writes `rope_parameters`, which many of mlx-vlm's families pass over."""
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:
        config["rope_theta"] = rope["rope_theta"]
        kind = rope.get("rope_type", "default")
        if kind != "default" or "mrope_section" in rope:
            config["rope_scaling"] = {"type": kind, **rope}
