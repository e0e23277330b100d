"""The families that need only a line or two."""

from mlx_weft.models.quirks.common import Quirks


class Lfm2(Quirks):
    def fix_config(self) -> None:
        self.text.setdefault("block_dim", self.text["hidden_size"])


class Llava(Quirks):
    def fix_config(self) -> None:
        # Transformers files Pixtral under LLaVA, and mlx-vlm has a family for it.
        if self.config["vision_config"].get("model_type") == "pixtral":
            self.config["model_type"] = "pixtral"


class PaddleOcr(Quirks):
    def fix_config(self) -> None:
        self.config["vision_config"]["model_type"] = "paddleocr_vl"
        self.flatten()
