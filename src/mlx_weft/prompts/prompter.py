"""Turns a conversation into a prompt: template, then tokens, with each item's span spliced in."""

import bisect
import hashlib
import re
from collections.abc import Iterator
from typing import Any

from mlx_weft.checkpoint import Checkpoint, text_config
from mlx_weft.conversation import Conversation, Modality, RawText
from mlx_weft.errors import ModelError, PromptTooLong, RequestError
from mlx_weft.prompt import Inputs, MediaSpan, Prompt
from mlx_weft.prompts.adjusting import check_settings
from mlx_weft.prompts.escaping import drop_joints_in, mend
from mlx_weft.prompts.items import Item, Opened, Opener
from mlx_weft.prompts.loading import find_chat_template, load_processor
from mlx_weft.prompts.markers import find_markers
from mlx_weft.prompts.memo import Memo
from mlx_weft.prompts.processor import Content, Processed, Processor
from mlx_weft.prompts.script import Scribe, Script
from mlx_weft.prompts.template import BARE_TEMPLATE, Template
from mlx_weft.prompts.tokens import Tokens
from mlx_weft.settings import MIB, ModelSettings

# Past this, a request's inputs are dropped, and made again when the engine gets to them.
_HELD_INPUT_BYTES = 256 * MIB


class Prompter:
    """Blocking, and safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint, settings: ModelSettings) -> None:
        loaded = load_processor(checkpoint, settings.trust_remote_code)
        self.tokenizer = getattr(loaded, "tokenizer", loaded)
        self.chat_template = find_chat_template(checkpoint.folder, loaded, self.tokenizer)
        template = Template(
            self.chat_template or BARE_TEMPLATE, self.tokenizer, checkpoint.modalities
        )
        self.knows_tools = template.traits.tools
        self.end_tokens = _end_tokens(checkpoint, self.tokenizer, template.closing_mark())

        self._checkpoint = checkpoint
        self._settings = settings
        self._tokens = Tokens(self.tokenizer)
        self._raw = loaded if checkpoint.modalities else None
        self._processor = Processor(loaded, checkpoint, self._tokens)
        self._markers = find_markers(checkpoint, loaded, template.traits.markers)
        self._opener = Opener(checkpoint, loaded, settings.media)
        self._processed: Memo[Processed] = Memo(keep=Processed.without_inputs)

        controls = self._control_tokens(template)
        drop_joints_in(self._tokens.backend, controls)
        self._scribe = Scribe(template, controls, settings.template_kwargs)
        try:
            check_settings(settings.processor_kwargs, self._raw, settings.media.max_image_pixels)
        except RequestError as error:
            raise ModelError(
                str(error).replace("mm_processor_kwargs", "--mm-processor-kwargs")
            ) from None

    def build(self, source: Conversation | RawText, whole: bool = False) -> Prompt:
        """With `whole`, media is processed with the prompt, for a model that cannot take spans."""
        if isinstance(source, RawText):
            return self._raw_prompt(source.content)
        check_settings(source.processor_kwargs, self._raw, self._settings.media.max_image_pixels)
        settings = {**self._settings.processor_kwargs, **source.processor_kwargs}
        conversation = self._opener.open(source, settings)
        script = self._scribe.write(conversation)
        prompt = self._spliced(script)
        if not prompt.tokens:
            raise RequestError("The prompt is empty. Send some text.", "messages")
        return self._whole(script, prompt) if whole and prompt.spans else prompt

    def _raw_prompt(self, content: str | tuple[int, ...]) -> Prompt:
        if not content:
            raise RequestError("The prompt is empty. Send some text.", "prompt")
        if isinstance(content, str):
            ids = self._encode(mend(content))[0]
            content = (*self._opening_for(ids), *ids)
        elif not 0 <= min(content) <= max(content) < self._tokens.size:
            raise RequestError(f"Token ids must be from 0 to {self._tokens.size - 1}.", "prompt")
        return Prompt(content, history_length=len(content))

    def _spliced(self, script: Script) -> Prompt:
        tokens: list[int] = []
        spans: list[MediaSpan] = []
        text, held = "", 0
        for piece in _pieces(script):
            if isinstance(piece, str):
                text += piece
                continue
            done = self._processed.get(piece.key, lambda item=piece: self._process(item))  # type: ignore[misc]
            tokens += self._encode(text + done.before, tokens)[0]
            held += _size(done.inputs)
            inputs = done.inputs if held <= _HELD_INPUT_BYTES or not spans else None
            spans.append(self._span(piece, len(tokens), len(done.tokens), inputs))
            tokens += done.tokens.tolist()
            text = done.after
            self._check_length(len(tokens))
        ids, ends = self._encode(text, tokens)
        history = len(tokens) + bisect.bisect_right(ends, len(text) - script.opening)
        tokens += ids

        # Processors add the tokenizer's opening where a template leaves it out. Tokenizers do not.
        opening = self._opening_for(tokens) if self._raw else []
        for span in spans:
            span.start, span.end = span.start + len(opening), span.end + len(opening)
        return Prompt((*opening, *tokens), tuple(spans), len(opening) + history)

    def _span(self, item: Item, start: int, length: int, inputs: Inputs | None) -> MediaSpan:
        def process() -> Inputs:
            return self._process(item).inputs or {}

        return MediaSpan(
            start, start + length, item.kind, item.key, process, inputs, item.source_bytes
        )

    def _process(self, item: Item) -> Processed:
        with self._processor.turnstile:
            marker = self._markers[item.kind]
            return self._processor.process_item(item.kind, item.read(), marker, item.settings)

    def _whole(self, script: Script, spliced: Prompt) -> Prompt:
        pieces = list(_pieces(script))
        items = [piece for piece in pieces if isinstance(piece, Item)]
        text = "".join(p if isinstance(p, str) else self._markers[p.kind] for p in pieces)

        def process() -> tuple[list[int], Inputs]:
            with self._processor.turnstile:
                media: dict[Modality, list[Content]] = {}
                for item in items:
                    media.setdefault(item.kind, []).append(item.read())
                return self._processor.process_whole(text, media, items[0].settings)

        tokens, inputs = process()
        key = hashlib.sha256(b"".join(item.key for item in items) + text.encode()).digest()
        size = sum(item.source_bytes for item in items)
        span = MediaSpan(0, len(tokens), items[0].kind, key, lambda: process()[1], None, size)
        return Prompt(tuple(tokens), (span,), whole_inputs=inputs)

    def _encode(self, text: str, before: list[int] | None = None) -> tuple[list[int], list[int]]:
        # A token takes a hundred times the memory of its text, so try a huge text's start first.
        if len(text) > (plenty := max(500_000, 16 * self._checkpoint.context_length)):
            self._check_length(len(self._tokens.encode(text[:plenty])[0]))
        return self._tokens.encode(text, before[-1] if before else None)

    def _check_length(self, count: int) -> None:
        """Stops work on a hopeless prompt. One that is just too long is finished and counted."""
        if count > max(2 * (context := self._checkpoint.context_length), 16384):
            raise PromptTooLong(
                f"The prompt takes more than {count} tokens. This model holds {context}, reply "
                "included. Shorten the text, or send fewer or smaller images.",
                "messages",
            )

    def _opening_for(self, tokens: list[int]) -> list[int]:
        return [] if self._tokens.count_opening(tokens) else self._tokens.opening

    def _control_tokens(self, template: Template) -> set[str]:
        """What a client's text must not become: all but a page reader's task tokens."""
        configs = (self._checkpoint.config, text_config(self._checkpoint.config))
        named = [
            v
            for c in configs
            for k, v in c.items()
            if re.search("token_(id|index)$", k) and isinstance(v, int)
        ]
        written = {mark for mark in template.own_marks() if re.fullmatch(r"[<\[].+[>\]]", mark)}
        markers = {marker.strip() for marker in self._markers.values()}
        controls = self._tokens.special() | self._tokens.spellings(named) | written | markers
        tasks = self._checkpoint.family.task_tokens
        return {control for control in controls if not re.fullmatch(tasks, control)}


def _pieces(script: Script) -> Iterator[str | Item]:
    for piece in script.pieces:
        if isinstance(piece, Opened):
            yield from piece.pieces
        elif isinstance(piece, str):
            yield piece


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return getattr(value, "nbytes", 0)


def _end_tokens(checkpoint: Checkpoint, tokenizer: Any, closing: str | None) -> frozenset[int]:
    configs = (checkpoint.config, text_config(checkpoint.config), checkpoint.generation_config)
    stated = [config.get("eos_token_id") for config in configs]
    stated += [tokenizer.eos_token_id, closing and tokenizer.convert_tokens_to_ids(closing)]
    groups = (ids if isinstance(ids, list) else [ids] for ids in stated)
    return frozenset(token for ids in groups for token in ids if isinstance(token, int))
