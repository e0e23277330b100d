"""Snapshots of what requests have computed, found again by their tokens and media."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_MAX_ENTRIES = 256  # a look-up compares with each


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True, eq=False)
class Prefix:
    salt: str
    keys: np.ndarray
    can_cut: bool  # recurrent state, and a window that has slid, serve only their own length
    snapshot: Any
    nbytes: int
    owner: int  # the request that computed it

    def serves(self, shared: int) -> int:
        """How many tokens it saves a request with which it shares this many."""
        return shared if self.can_cut or shared == len(self.keys) else 0


@dataclass(frozen=True)
class Match:
    prefix: Prefix | None = None
    length: int = 0
    seen: int = 0  # the longest prefix that was computed before, whether or not a snapshot has it


class PrefixCache:
    def __init__(self) -> None:
        self._entries: list[Prefix] = []  # least recently used first
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def match(self, salt: str, keys: np.ndarray) -> Match:
        best, length, seen = None, 0, 0
        for entry in reversed(self._entries):
            shared = shared_length(entry.keys, keys) if entry.salt == salt else 0
            seen = max(seen, shared)
            if entry.serves(shared) > length:
                best, length = entry, shared
        return Match(best, length, seen)

    def touch(self, entry: Prefix) -> None:
        self._entries.remove(entry)
        self._entries.append(entry)

    def add(self, new: Prefix) -> None:
        """Keep `new`, in the place of the entries that it makes needless."""
        self._keep(
            [
                entry
                for entry in self._entries
                if entry.salt != new.salt
                or new.serves(shared_length(entry.keys, new.keys)) < len(entry.keys)
            ]
            + [new]
        )

    def forget(self, owner: int) -> None:
        self._keep([entry for entry in self._entries if entry.owner != owner])

    def trim(self, limit: int) -> int:
        """Evict down to `limit` bytes. Returns how many entries went."""
        before = len(self._entries)
        while self._entries and (self.nbytes > limit or len(self._entries) > _MAX_ENTRIES):
            self.nbytes -= self._entries.pop(0).nbytes
        return before - len(self._entries)

    def clear(self) -> None:
        self._keep([])

    def _keep(self, entries: list[Prefix]) -> None:
        self._entries = entries
        self.nbytes = sum(entry.nbytes for entry in entries)
