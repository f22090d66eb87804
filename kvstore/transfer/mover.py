"""What `Cache` needs from the code that copies bytes, on the CPU or on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Slots = Any  # `Ints`, or a tensor on the GPU that the caller's thread must not read

LANES = 3  # loads that run side by side
GROUP_BYTES = 4 * 2**20  # less than this is not worth a launch of its own
GROUP_LAYERS = 8


def layer_groups(layers: range, size: int) -> list[range]:
    """Groups of 1, 1, 2, 4, 8, 8... layers: the first come soon, and launches stay few."""
    groups, start, least = [], layers.start, -(-GROUP_BYTES * len(layers) // max(size, 1))
    while start < layers.stop:
        count = max(least, min(start - layers.start, GROUP_LAYERS))
        groups.append(range(start, start := min(start + count, layers.stop)))
    return groups


def select(slots: Slots, parts: Sequence[slice]) -> Slots:
    if isinstance(slots, np.ndarray):
        return np.concatenate([slots[part] for part in parts])
    import torch

    return torch.cat([slots[part] for part in parts])


class Loading(NamedTuple):
    finish: Callable[[], None]  # call once, in the order of its lane; returns when all is copied
    wait_layer: Callable[[int], None]
    quick: bool = False  # `finish` takes less time than handing it to another thread


class Mover(Protocol):
    packed_bytes: int  # 0 if its pages are all raw

    def load(self, places: Ints, slots: Slots, layers: range, lane: int) -> Loading:
        """Start a load that follows the caller's work so far."""

    def mark(self) -> Any:
        """On the caller's thread: its work so far."""

    def follow(self, mark: Any) -> None:
        """Order the caller's next work after a mark."""

    def reached(self, mark: Any, wait: bool) -> bool: ...

    def on_host(self, slots: Slots, after: Any) -> Ints: ...

    def store(
        self, offsets: Ints, slots: Ints, layers: range, after: Any, encoding: int
    ) -> Callable[[], Flags | None]:
        """The result returns when the bytes are in the arena, with the pages that did not pack."""

    def prepare_shuttles(self) -> None:
        """Do now what the first `shuttle` would wait for."""

    def on_device(self, slots: Slots) -> Slots:
        """A copy that `shuttle` can take, after the caller's work so far."""

    def shuttle(self, address: int, slots: Slots, layers: range, load: bool) -> None:
        """As the caller's next work, copy some layers of slots to or from rows at `address`, on
        the same device."""
