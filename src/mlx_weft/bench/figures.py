"""What a workload measures, and the arithmetic from exchanges to figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from mlx_weft.bench.client import BenchError, Exchange

Better = Literal["higher", "lower"] | None  # None: the figure is not a contest


@dataclass(frozen=True)
class Figure:
    name: str  # empty for a workload's only or main figure
    value: float
    unit: str
    better: Better = None


def speed(name: str, tokens_a_second: float) -> Figure:
    return Figure(name, tokens_a_second, "tok/s", "higher")


def wait(name: str, seconds: float) -> Figure:
    return Figure(name, seconds, "s", "lower")


def throughput(exchanges: Sequence[Exchange]) -> float:
    """Tokens out a second, from the first request's start to the last one's end."""
    seconds = max(each.ended for each in exchanges) - min(each.sent for each in exchanges)
    return sum(each.completion_tokens for each in exchanges) / seconds


def decode_speed(exchanges: Sequence[Exchange]) -> float:
    """Tokens out a second while all of the streams were flowing, so with no prefill in it."""
    start = max(each.arrivals[0] for each in exchanges)
    end = min(each.arrivals[-1] for each in exchanges)
    if end <= start:
        raise BenchError(f"The server did not run {len(exchanges)} streams at once.")
    tokens = 0.0
    for each in exchanges:
        chunks = sum(start < arrival <= end for arrival in each.arrivals)
        tokens += each.completion_tokens * chunks / len(each.arrivals)
    return tokens / (end - start)


def longest_silence(exchange: Exchange) -> float:
    return max((later - earlier for earlier, later in pairwise(exchange.arrivals)), default=0.0)


def copied_share(reply: str, source: str, run: int = 4) -> float:
    """The share of the reply's runs of words that stand in the source."""
    words = reply.split()
    runs = [" ".join(words[start : start + run]) for start in range(len(words) - run + 1)]
    return sum(each in source for each in runs) / max(len(runs), 1)
