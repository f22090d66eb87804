"""What the pool needs from a lower tier."""

from collections import Counter
from importlib import import_module
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..keys import Keys
from ..space import Space

Offsets = NDArray[np.int64]
ABSENT = -1


class Tier(Protocol):
    """It is given the arena when it is made, and moves pages straight to and from it.

    One thread puts while others find and get. Any call may be slow or raise, which costs hits and
    nothing else. None touches the arena once it has returned.
    """

    counts: Counter[str]  # "damaged_pages", and what else is worth a metric

    def find(self, space: Space, keys: Keys) -> NDArray[np.int8]:
        """Each page's encoding, or `ABSENT`. It counts as a use, most of all of the first."""

    def put(self, space: Space, encoding: int, keys: Keys, offsets: Offsets) -> None:
        """Keep the pages that it lacks."""

    def get(self, space: Space, encoding: int, keys: Keys, offsets: Offsets) -> NDArray[np.bool_]:
        """Which pages arrived whole. It writes nowhere but in these pages' room."""

    def flush(self, namespace: str | None) -> None:
        """Drop a namespace's pages, or all, for good. No put runs meanwhile."""

    def close(self) -> None: ...


def tier_class(name: str) -> Any:
    """`name` is the cache source that the tier's hits count as."""
    module = {"disk": "disk", "remote": "cluster"}[name]
    return getattr(import_module(f"{__package__}.{module}"), module.title())
