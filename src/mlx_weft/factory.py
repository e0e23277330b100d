"""The one place that builds engines, and so the one place for every guard."""

import logging

from mlx_weft.checkpoint import Checkpoint, find_checkpoint
from mlx_weft.engine import Engine, SharedMemory
from mlx_weft.errors import ModelError
from mlx_weft.instance import Instance
from mlx_weft.models.loading import load_module
from mlx_weft.models.model import Model
from mlx_weft.models.tuned import tune
from mlx_weft.prompts import Prompter
from mlx_weft.settings import ModelSettings
from mlx_weft.status import ModelInfo

log = logging.getLogger(__name__)


def build_instance(settings: ModelSettings, memory: SharedMemory | None = None) -> Instance:
    """Loads a model and starts its engine. Blocks, and raises `ModelError`."""
    checkpoint = find_checkpoint(settings)
    _check_demands(checkpoint, settings)
    prompter = Prompter(checkpoint, settings)
    kernels = "stock MLX"

    def load() -> Model:
        nonlocal kernels
        module, attend = load_module(checkpoint, settings), None
        if settings.tuned_kernels:
            tuning = tune(module)
            kernels, attend = tuning.name, tuning.attend
        return Model(module, checkpoint.family, settings.engine, attend=attend)

    engine = Engine(load, settings.engine, memory)
    info = ModelInfo(
        checkpoint.model_type,
        checkpoint.modalities,
        checkpoint.context_length,
        engine.batching,
        kernels,
    )
    log.info("Loaded %s. Kernels: %s. Batching: %s.", settings.model, kernels, engine.batching)
    return Instance(checkpoint, settings, prompter, engine, info)


def _check_demands(checkpoint: Checkpoint, settings: ModelSettings) -> None:
    if settings.mllm and not checkpoint.modalities:
        raise ModelError(
            f"--mllm asks for a multimodal model, but the files of {settings.model} describe a "
            "text model. Leave out --mllm, or choose a vision model."
        )
