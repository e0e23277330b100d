"""What transformers computes for a conversation."""

import io
import json
import sys
import wave
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from mlx_weft.conversation import Text


class Oracle:
    def __init__(self, folder, prompter) -> None:
        config = transformers.AutoConfig.from_pretrained(folder)
        sees = hasattr(config, "vision_config")
        kind = (
            transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        )
        self._model = kind.from_pretrained(folder, dtype=torch.float32)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._processor = _processor(folder, self._tokenizer) if sees else None
        self._prompter = prompter

    def logprobs(self, conversation, prompt, reply) -> np.ndarray:
        """Before each token of `reply`, from one pass over the whole text, with no cache."""
        inputs = self._inputs(conversation, prompt)
        assert inputs["input_ids"][0].tolist() == list(prompt.tokens)
        count = len(reply) - 1
        inputs["input_ids"] = torch.tensor([[*prompt.tokens, *reply[:-1]]])
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, count))
        if (mask := inputs.get("cross_attention_mask")) is not None:
            inputs["cross_attention_mask"] = torch.cat([mask, *[mask[:, -1:]] * count], dim=1)
        inputs.pop("attention_mask", None)
        with torch.no_grad():
            return self._model(**inputs).logits[0, -len(reply) :].log_softmax(-1).numpy()

    def _inputs(self, conversation, prompt) -> dict:
        if not conversation.media:
            return {"input_ids": torch.tensor([prompt.tokens])}
        if self._processor is None or any(part.kind == "video" for part in conversation.media):
            return self._inputs_from_mlx_vlm(conversation)
        messages = [
            {"role": message.role, "content": [_content(part) for part in message.parts]}
            for message in conversation.messages
        ]
        return dict(
            self._processor.apply_chat_template(
                messages,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        )

    def _inputs_from_mlx_vlm(self, conversation) -> dict:
        """mlx-vlm's processor on the whole conversation, and not item by item as Weft calls it."""
        whole = self._prompter.build(conversation, whole=True)
        inputs = {name: torch.tensor(np.array(value)) for name, value in whole.whole_inputs.items()}
        ids = inputs["input_ids"] = torch.tensor([whole.tokens])
        if "video_position_ids" in inputs:  # Gemma 4's frames, which transformers wants in a row
            for name in ("pixel_values_videos", "video_position_ids"):
                inputs[name] = inputs[name].flatten(0, -3)
            inputs["num_frames_per_video"] = torch.tensor([len(inputs["video_position_ids"])])
        config = self._model.config
        if hasattr(config, "video_token_id"):
            kinds = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
            inputs.setdefault("mm_token_type_ids", kinds)
        return inputs


def _content(part) -> dict:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.kind == "image":
        return {"type": "image", "image": part.source}
    with wave.open(io.BytesIO(part.source)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    return {"type": "audio", "audio": samples.astype(np.float32) / 32768}


def _processor(folder, tokenizer):
    """Put together by hand, to leave out its video half."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    config = json.loads((folder / "processor_config.json").read_text())
    name = config.pop("processor_class").replace("SmolVLM", "Idefics3")
    if name in (
        "Lfm2VlProcessor",
        "Gemma4UnifiedProcessor",
    ):  # they need torchvision, as video does
        return None
    kind = _pixtral() if name == "PixtralProcessor" else getattr(transformers, name)
    lenient = type(name, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(kind.get_attributes(), SimpleNamespace(model_input_names=[]))
    parts |= {"tokenizer": tokenizer, "image_processor": AutoImageProcessor.from_pretrained(folder)}
    if sound := config.get("feature_extractor"):
        parts["feature_extractor"] = getattr(transformers, sound["feature_extractor_type"])()
    return lenient(**config | parts, chat_template=tokenizer.chat_template)


def _pixtral():
    """Its one need of torchvision is a function that the PIL module has too."""
    images = "transformers.models.pixtral.image_processing_pixtral"
    sys.modules[images] = import_module(images.replace("processing_", "processing_pil_"))
    try:
        return import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[images]
