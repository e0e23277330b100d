"""A model's chat template, and what it can show. Its traits are found by trying it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from mlx_weft.conversation import Modality
from mlx_weft.errors import RequestError

Turn = dict[str, Any]

# For page readers and base models, which come with no template.
BARE_TEMPLATE = "{{ bos_token }}{{ messages | map(attribute='content') | join('\n') }}"

_FAILURES = (jinja2.TemplateError, ValueError, TypeError, LookupError, ArithmeticError)


@dataclass(frozen=True)
class Traits:
    # How the template writes each modality, if it takes that as a part of a user turn.
    markers: Mapping[Modality, str]
    parts_only: frozenset[str]  # the roles whose content must be a list of parts
    takes_parts: bool
    system: bool
    late_system: bool
    repeated_roles: bool
    tools: bool
    calls: bool  # old tool calls and their results
    parsed_arguments: bool
    long_call_ids: bool
    media_in_results: bool
    user_after_result: bool
    spaces_replies: bool  # it writes a space before a reply, which the model writes itself


class Template:
    def __init__(self, source: str, tokenizer: Any, modalities: Collection[Modality]) -> None:
        self._source = source
        self._variables = dict(tokenizer.special_tokens_map)
        self._tokenizer = tokenizer
        self._marks = {token.content for token in tokenizer.added_tokens_decoder.values()}
        self._parts_only = frozenset(filter(self._needs_parts, ("system", "user", "assistant")))
        self.traits = self._find_traits(modalities)

    def render(self, turns: Sequence[Turn], **variables: Any) -> str:
        try:
            variables = self._variables | variables
            return render_jinja_template([turns], chat_template=self._source, **variables)[0][0]
        except _FAILURES as error:
            reason = str(error).partition("Final message to continue")[0]
            raise RequestError(
                f"The model's chat template refuses this conversation: {reason}", "messages"
            ) from None

    def own_marks(self) -> set[str]:
        """The added tokens that the template writes."""
        sample = self._try(self._chat("user", "assistant", "user"), add_generation_prompt=True)
        return {mark for mark in self._marks if mark in self._source or mark in sample}

    def closing_mark(self) -> str | None:
        """The added token that ends a reply."""
        after = self._try(self._chat("user", "assistant", "user")).partition("Zq1")[2]
        marks = self._marks_in(after.partition("Zq2")[0])
        return marks[0][0] if marks and not after[: marks[0][1]].strip() else None

    def _find_traits(self, modalities: Collection[Modality]) -> Traits:
        user, reply = self._chat("user", "assistant")
        markers = {kind: marker for kind in modalities if (marker := self._marker(kind))}
        parsed = self._shows_calls({"Zq7": 1}, "Zq7abcdef")
        arguments = {"Zq7": 1} if parsed else '{"Zq7": 1}'
        exchange = self._exchange(arguments, "Zq7abcdef")
        pictured = exchange[-1] | {"content": [_text("Zq2"), {"type": "image"}]}
        opening = self._try([user], add_generation_prompt=True)
        tool = {
            "name": "Zq5",
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }
        tools = [{"type": "function", "function": tool}]
        return Traits(
            markers=markers,
            parts_only=self._parts_only,
            takes_parts=self._shows([user | {"content": [_text("Zq0"), _text("Zq1")]}], 2),
            system=self._shows(self._chat("system", "user"), 2),
            late_system=self._shows(self._chat("system", "user", "system", "user"), 4),
            repeated_roles=self._shows(self._chat("assistant", "user", "user"), 3),
            tools="Zq5"
            in self._try(self._chat("system", "user"), tools=tools)
            + self._try([user], tools=tools),
            calls=self._shows_calls(arguments, "Zq7abcdef"),
            parsed_arguments=parsed,
            long_call_ids=self._shows_calls(arguments, "call_of_any_length"),
            media_in_results=markers.get("image", "\0") in self._try([*exchange[:-1], pictured]),
            user_after_result=self._shows([*exchange, self._turn("user", "Zq3")], 4),
            spaces_replies=bool(opening) and self._try([user, reply]).startswith(f"{opening} Zq1"),
        )

    def _marker(self, kind: Modality) -> str | None:
        plain = self._try([{"role": "user", "content": [_text("Zq0")]}])
        shown = self._try([{"role": "user", "content": [{"type": kind}, _text("Zq0")]}])
        marks = self._marks_in(shown)
        new = Counter(mark for mark, *_ in marks) - Counter(m for m, *_ in self._marks_in(plain))
        places = [(start, end) for mark, start, end in marks if mark in new]
        marker = shown[places[0][0] : places[-1][1]] if places else None
        return marker if marker and "Zq0" not in marker else None

    def _marks_in(self, text: str) -> list[tuple[str, int, int]]:
        present = sorted((m for m in self._marks if m.strip() and m in text), key=len, reverse=True)
        found = re.finditer("|".join(map(re.escape, present)) or "(?!)", text)
        return [(mark[0], *mark.span()) for mark in found]

    def _needs_parts(self, role: str) -> bool:
        def shows(content: Any) -> bool:
            turns: list[Turn] = [{"role": role, "content": content}]
            users = ([{"role": "user", "content": other}] for other in ("Zq", [_text("Zq")]))
            chats = {"system": lambda user: turns + user, "assistant": lambda user: user + turns}
            return any(self._shows(chats.get(role, lambda _: turns)(user), 1) for user in users)

        return not shows("Zq0") and shows([_text("Zq0")])

    def _shows_calls(self, arguments: Any, call_id: str) -> bool:
        text = self._try(self._exchange(arguments, call_id))
        return all(word in text for word in ("Zq1", "Zq2", "Zq7")) and "'Zq7'" not in text

    def _exchange(self, arguments: Any, call_id: str) -> list[Turn]:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": "Zq1", "arguments": arguments},
        }
        return [
            self._turn("user", "Zq0"),
            self._turn("assistant", "") | {"tool_calls": [call]},
            {"role": "tool", "content": "Zq2", "tool_call_id": call_id, "name": "tool"},
        ]

    def _chat(self, *roles: str) -> list[Turn]:
        return [self._turn(role, f"Zq{index}") for index, role in enumerate(roles)]

    def _turn(self, role: str, text: str) -> Turn:
        return {"role": role, "content": [_text(text)] if role in self._parts_only else text}

    def _shows(self, turns: list[Turn], words: int) -> bool:
        """Are the numbered words all there, and not as a printed list of parts?"""
        text = self._try(turns)
        return all(f"Zq{index}" in text for index in range(words)) and "'type': " not in text

    def _try(self, turns: list[Turn], **variables: Any) -> str:
        try:
            return self.render(turns, **variables)
        except RequestError:
            return ""


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
