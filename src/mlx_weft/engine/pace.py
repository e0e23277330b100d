"""How much prompt and vision work fits between two tokens of a stream, by the clock."""

_SHORTEST_SLICE = 0.03  # seconds; about as fast as people notice
_IDLE_SLICE = 0.1  # with no stream to feed, only new arrivals wait
_FEWEST_TOKENS = 64  # below this, a prompt is read at a fraction of the hardware's speed
_MEMORY = 0.8


class Pace:
    def __init__(self, max_chunk: int, fixed: bool) -> None:
        self._max_chunk = max_chunk
        self._fixed = fixed
        self._decode_seconds = 0.0
        self._token_seconds = 0.0

    def record(self, seconds: float, prompt_tokens: int) -> None:
        if not prompt_tokens:
            self._decode_seconds = _blend(self._decode_seconds, seconds)
        elif prompt_tokens >= _FEWEST_TOKENS // 2:
            extra = max(seconds - self._decode_seconds, seconds / 2)
            self._token_seconds = _blend(self._token_seconds, extra / prompt_tokens)

    def seconds(self, streams: bool) -> float:
        return max(_SHORTEST_SLICE, 2 * self._decode_seconds) if streams else _IDLE_SLICE

    def tokens(self, streams: bool) -> int:
        if self._fixed or not streams:
            return self._max_chunk
        fitting = int(self.seconds(streams) / self._token_seconds) if self._token_seconds else 0
        return min(max(fitting, _FEWEST_TOKENS), self._max_chunk)


def _blend(average: float, sample: float) -> float:
    return _MEMORY * average + (1 - _MEMORY) * sample if average else sample
