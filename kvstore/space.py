"""A space: the pages that may stand in for each other."""

from collections.abc import Sequence
from math import gcd

import msgspec
import numpy as np
from numpy.typing import NDArray

from .errors import BadInput

ALIGN = 64  # every page starts on a cache line
MAX_PAGE_BYTES = 2**30
MAX_NAME = 1024
RAW, PACKED = 0, 1  # a page's encodings


class Space(msgspec.Struct, frozen=True):
    """Two pages with one key are the same page only if every field here is equal."""

    namespace: str
    layout: str  # a digest of all that decides a page's bytes: layers, dtypes, shapes, shard
    page_bytes: int
    page_size: int = 1  # in tokens; only the ratios between the spaces of one lookup matter
    window: int = 0  # a hit needs its last `window` pages, or all of them if 0
    packed_bytes: int = 0  # the size of a packed page, if its pages may be packed

    def __post_init__(self) -> None:
        for name, text in ("namespace", self.namespace), ("layout", self.layout):
            if not (isinstance(text, str) and 0 < len(text) <= MAX_NAME and text.isprintable()):
                raise BadInput(
                    f"{name} must be 1 to {MAX_NAME} printable characters, not {text!r:.80}"
                )
        for name, least in ("page_bytes", 1), ("page_size", 1), ("window", 0), ("packed_bytes", 0):
            value = getattr(self, name)
            if not (type(value) is int and least <= value <= MAX_PAGE_BYTES):
                raise BadInput(f"{name} must be an int from {least} to 2**30, not {value!r}")

    def renamed(self, namespace: str) -> "Space":
        return Space(namespace, *msgspec.structs.astuple(self)[1:])

    @property
    def room(self) -> int:
        """The bytes of arena that one raw page takes."""
        return self.room_as(RAW)

    def room_as(self, encoding: int) -> int:
        return room_of(self.packed_bytes if encoding == PACKED else self.page_bytes)


def room_of(page_bytes: int) -> int:
    """The bytes of arena that a page of this size takes."""
    return -(-page_bytes // ALIGN) * ALIGN


def decode(places: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Offsets and encodings. The daemon gives a stored page's as one number, their sum."""
    return places & -ALIGN, places & ALIGN - 1


def spans(spaces: Sequence[Space]) -> list[int]:
    """How many keys of a lookup make one page of each space. A page has the last one's name."""
    tokens_a_key = gcd(*(space.page_size for space in spaces))
    return [space.page_size // tokens_a_key for space in spaces]
