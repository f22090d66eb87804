"""What `Cache` needs from the code that copies bytes, on the CPU or on a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Slots = Any  # `Ints`, or a tensor on the GPU that the caller's thread must not read


class Loading(NamedTuple):
    finish: Callable[[], None]  # call once, in the order of the loads; returns when all is copied
    wait_layer: Callable[[int], None]
    quick: bool = False  # `finish` takes less time than handing it to another thread


class Mover(Protocol):
    def load(self, offsets: Ints, slots: Slots, layers: range) -> Loading:
        """Start a load that follows the caller's work so far."""

    def mark(self) -> Any:
        """On the caller's thread: its work so far, for a store to follow."""

    def store(self, offsets: Ints, slots: Slots, which: Ints, layers: range, after: Any) -> None:
        """Copy `slots[which]`. Returns when the bytes are in the arena."""
