"""The Gemma families."""

from mlx_weft.models.quirks.common import Quirks, spell_out_rope


class Gemma3(Quirks):
    def fix_config(self) -> None:
        text = self.text
        if rope := text.get("rope_parameters"):
            spell_out_rope(text, rope["full_attention"])
            text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        if "rope_theta" in text:
            text["rope_global_base_freq"] = text["rope_theta"]
        if "full_attention" in (kinds := text.get("layer_types") or ()):
            text["sliding_window_pattern"] = kinds.index("full_attention") + 1
        if "mm_tokens_per_image" in self.config:
            text["mm_tokens_per_image"] = self.config["mm_tokens_per_image"]
