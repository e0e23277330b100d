"""Text to token ids, in pieces that join up to what the whole text would give."""

from collections.abc import Collection, Sequence
from typing import Any

from mlx_weft.errors import ModelError


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError("The model has no tokenizer.json. Use a conversion that has one.")
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_padding()
        self.backend.no_truncation()
        self.size = max(len(tokenizer), tokenizer.vocab_size)
        self.added = self.backend.get_added_tokens_decoder()
        framed = self.backend.encode("a")
        # What the tokenizer puts before any text.
        self.opening: list[int] = framed.ids[: framed.special_tokens_mask.index(0)]
        self._openers = {*self.opening, tokenizer.bos_token_id}
        self._anchor = next((i for i, t in self.added.items() if t.special and not t.rstrip), None)

    def special(self) -> set[str]:
        return {token.content for token in self.added.values() if token.special}

    def spellings(self, ids: Collection[int]) -> set[str]:
        return {self.added[token].content for token in ids if token in self.added}

    def is_mark(self, token: int) -> bool:
        """Is it a placeholder, or a mark around one? Some families use ids outside the vocabulary."""
        if token in self.added:
            return token not in self._openers and bool(self.added[token].content.strip())
        return not 0 <= token < self.size

    def count_opening(self, ids: Sequence[int]) -> int:
        return next((i for i, token in enumerate(ids) if token not in self._openers), len(ids))

    def encode(self, text: str, after: int | None = None) -> tuple[list[int], list[int]]:
        """The ids, and where each ends in the text. `after` is the mark that the text follows.

        Some tokenizers give a space to the text that opens a prompt, and to no other.
        """
        mark = self._mark(after) if after is not None else ""
        # The batch call is the one that lets other threads run.
        (encoding,) = self.backend.encode_batch([mark + text], add_special_tokens=False)
        skipped = bool(mark)
        return encoding.ids[skipped:], [end - len(mark) for _, end in encoding.offsets[skipped:]]

    def decode(self, ids: list[int]) -> str:
        anchor = [] if self._anchor is None else [self._anchor]
        text = self.backend.decode(anchor + ids, skip_special_tokens=False)
        return text[len(self.backend.decode(anchor, skip_special_tokens=False)) :]

    def _mark(self, token: int) -> str:
        added = self.added.get(token) or self.added.get(self._anchor)
        return added.content if added else ""
