"""From a checkpoint's files to mlx-vlm's model, in the precision that was asked for."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx_vlm.utils import load_model, skip_multimodal_module

from mlx_weft.checkpoint import Checkpoint
from mlx_weft.errors import ModelError
from mlx_weft.models.quirks.configs import corrected_config
from mlx_weft.settings import ModelSettings

GROUP_SIZE = 64


def load_module(checkpoint: Checkpoint, settings: ModelSettings) -> nn.Module:
    """Call this on the thread that will run the model: an MLX array belongs to its thread."""
    with corrected_folder(checkpoint) as folder:
        module = load_model(folder, lazy=True, trust_remote_code=settings.trust_remote_code)
    if settings.dtype != "auto":
        module.set_dtype(getattr(mx, settings.dtype))
    if settings.quantize:
        _quantize(module, checkpoint, settings)
    mx.eval(module.parameters())
    return module


@contextmanager
def corrected_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """mlx-vlm takes a config only from disk, so it gets links to the files and our config."""
    with tempfile.TemporaryDirectory(prefix="weft-") as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(corrected_config(checkpoint)))
        for file in checkpoint.folder.iterdir():
            if file.name != "config.json":
                (folder / file.name).symlink_to(file)
        yield folder


def _quantize(module: nn.Module, checkpoint: Checkpoint, settings: ModelSettings) -> None:
    """Quantizes the language model. The towers are small and lose the most, so they stay."""
    if "quantization" in checkpoint.config or "quantization_config" in checkpoint.config:
        raise ModelError(f"{settings.model} is quantized already. Leave out --quantize.")
    familys_choice = getattr(module.language_model, "quant_predicate", None)

    def choose(path: str, layer: nn.Module) -> bool | dict:
        if skip_multimodal_module(path) or not hasattr(layer, "to_quantized"):
            return False
        if layer.weight.shape[-1] % GROUP_SIZE:
            return False
        return familys_choice(path, layer) if familys_choice else True

    nn.quantize(module.language_model, GROUP_SIZE, settings.quantize, class_predicate=choose)
