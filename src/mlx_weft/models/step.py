"""One pass's tokens: whose each is, where it stands and what it may see."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import mlx.core as mx
import numpy as np

from mlx_weft.models.encoder import Encoding
from mlx_weft.models.layout import Layer
from mlx_weft.models.pool import Seat
from mlx_weft.models.slab import Slab, latest_positions


@dataclass(eq=False)
class Row:
    """The tokens that one sequence brings to a step."""

    seat: Seat
    start: int  # how many of its tokens came before
    tokens: Sequence[int]
    logits: int = 0  # how many of the last tokens need logits
    media: Sequence[tuple[int, Encoding]] = ()  # the spans that reach into it, with their starts
    carried: int | None = None  # its first token is unread, at this index of the last step's draw

    def overlaps(self) -> list[tuple[Encoding, slice, slice]]:
        """For each span: its encoding, the row's tokens that are in it, and which of its own."""
        found = []
        for at, encoding in self.media:
            first = max(at, self.start)
            end = min(at + encoding.length, self.start + len(self.tokens))
            ours, theirs = slice(first - self.start, end - self.start), slice(first - at, end - at)
            found.append((encoding, ours, theirs))
        return found


class Group:
    """The rows that share a slab. `slots`, `positions` and `reach` have an entry per token."""

    def __init__(self, rows: list[Row], offset: int, two_way: str) -> None:
        self.slab: Slab = rows[0].seat.slab
        self.rows = rows
        self.slots = np.array([row.seat.slot for row in rows for _ in row.tokens], np.int32)
        self.positions = np.array(
            [row.start + i for row in rows for i in range(len(row.tokens))], np.int32
        )
        self.tokens = slice(offset, offset + len(self.slots))
        self._two_way = two_way
        self._shared: dict[object, mx.array | str | None] = {}  # by the layers of one kind

    @cached_property
    def reach(self) -> np.ndarray:
        """Each token's own position, or the end of its image if images attend both ways."""
        reach, offset = self.positions.copy(), 0
        for row in self.rows:
            for encoding, ours, theirs in row.overlaps():
                reach[offset:][ours] += encoding.ahead[theirs]
            offset += len(row.tokens)
        return reach

    def visible(self, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last position that each token attends to."""
        first = np.maximum(self.positions + 1 - (layer.window or self.slab.capacity), 0)
        two_way = self._two_way == "all" or (self._two_way == "sliding" and layer.window)
        return first, self.reach if two_way else self.positions

    # Stock ops want a rectangle of slots by tokens. Its gaps repeat a token and are dropped again.

    @cached_property
    def _cells(self) -> tuple[np.ndarray, np.ndarray]:
        return self.slots, np.concatenate([np.arange(len(row.tokens)) for row in self.rows])

    @cached_property
    def _grid(self) -> np.ndarray:
        slots, places = self._cells
        height = self.slab.slots if self.slab.layout.recurrent else slots.max() + 1
        grid = np.zeros((height, places.max() + 1), np.int32)
        grid[slots, places] = np.arange(len(slots))
        return grid

    @cached_property
    def _indices(self) -> tuple[mx.array, mx.array]:
        slots, places = self._cells
        there = self._grid + self.tokens.start
        return mx.array(there), mx.array((slots * there.shape[1] + places).astype(np.int32))

    def spread(self, packed: mx.array) -> mx.array:
        """From the step's `[tokens, ...]` to this group's `[slots, tokens per slot, ...]`."""
        return mx.take(packed, self._indices[0], axis=0)

    def gather(self, grid: mx.array) -> mx.array:
        """From this group's `[slots, tokens per slot, ...]` to its `[tokens, ...]`."""
        return mx.take(grid.flatten(0, 1), self._indices[1], axis=0)

    def width(self, layer: Layer) -> int:
        """How many of the layer's columns are in use."""
        return min(self.slab.columns(layer), int(self.positions.max()) + 1)

    @cached_property
    def slot_array(self) -> mx.array:
        return mx.array(self.slots)

    def column_array(self, layer: Layer) -> mx.array:
        key = ("columns", layer.window)
        if key not in self._shared:
            self._shared[key] = mx.array(self.positions % self.slab.columns(layer))
        return self._shared[key]  # type: ignore[return-value]

    def mask(self, layer: Layer) -> mx.array | str | None:
        key = ("mask", layer.window)
        if key not in self._shared:
            self._shared[key] = self._make_mask(layer)
        return self._shared[key]

    def _make_mask(self, layer: Layer) -> mx.array | str | None:
        first, last = self.visible(layer)
        if len(self.rows) == 1 and not first.any() and np.array_equal(last, self.positions):
            return "causal" if len(last) > 1 else None
        written = self.positions[self._grid].max(axis=1, where=self._filled, initial=0)
        held = latest_positions(written[:, None], self.slab.columns(layer), self.width(layer))
        keys = mx.array(held)[:, None, None, :]
        low, high = (mx.array(edge[self._grid])[:, None, :, None] for edge in (first, last))
        return (keys >= low) & (keys <= high)

    @cached_property
    def _filled(self) -> np.ndarray:
        filled = np.zeros(self._grid.shape, bool)
        filled[self._cells] = True
        return filled


class Step:
    """All rows of a pass, ordered so that each slab's tokens stand together."""

    def __init__(self, rows: Sequence[Row], two_way: str) -> None:
        order = {slab: i for i, slab in enumerate(dict.fromkeys(row.seat.slab for row in rows))}
        self.rows = sorted(rows, key=lambda row: order[row.seat.slab])
        self.groups: list[Group] = []
        self.offsets: dict[Row, int] = {}
        self.size = 0
        for _, members in groupby(self.rows, key=lambda row: row.seat.slab):
            self.groups.append(Group(list(members), self.size, two_way))
            for row in self.groups[-1].rows:
                self.offsets[row] = self.size
                self.size += len(row.tokens)
        self.positions = np.concatenate([group.positions for group in self.groups])
        # The tokens that need logits, in the caller's order.
        self.wanted = [
            self.offsets[row] + i
            for row in rows
            for i in range(len(row.tokens) - row.logits, len(row.tokens))
        ]

    def overlaps(self) -> list[tuple[Encoding, slice, slice]]:
        """As `Row.overlaps`, for all rows, with the step's token indices."""
        return [
            (encoding, slice(at + ours.start, at + ours.stop), theirs)
            for row, at in self.offsets.items()
            for encoding, ours, theirs in row.overlaps()
        ]
