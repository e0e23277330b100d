"""Tells the replies to several prompts as one reply."""

from collections.abc import AsyncIterable, AsyncIterator, Sequence
from dataclasses import replace

from mlx_weft.events import Event, Usage


def chained(replies: Sequence[AsyncIterable[Event]], n: int) -> AsyncIterator[Event]:
    """Each reply has `n` choices. They are read in turn, while they run in one batch."""
    return aiter(replies[0]) if len(replies) == 1 else _chained(replies, n)


async def _chained(replies: Sequence[AsyncIterable[Event]], n: int) -> AsyncIterator[Event]:
    usages = []
    for position, reply in enumerate(replies):
        async for event in reply:
            if isinstance(event, Usage):
                usages.append(event)
            else:
                yield replace(event, choice=position * n + event.choice)
    yield Usage(
        prompt_tokens=sum(usage.prompt_tokens for usage in usages),
        completion_tokens=sum(usage.completion_tokens for usage in usages),
        cached_tokens=sum(usage.cached_tokens for usage in usages),
        timing=usages[-1].timing,
    )
