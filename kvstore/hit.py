"""A hit: stored pages, leased and ready to load."""

from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from .errors import BadInput
from .lease import Lease
from .protocol import Ranges
from .space import Space, spans


class Ticket(msgspec.Struct):
    pool: str
    owner: int
    number: int
    length: int
    spaces: list[Space]
    offsets: list[memoryview]


class Hit:
    """The longest stored prefix of some keys; `len` counts them.

    Its pages cannot be evicted, flushed away or overwritten until `release`, or the end of its
    `with` block, and after that until every load of it has ended.

    From a lookup, `tiers` has the range of its keys that each lower tier has just brought up, and
    `coming` how many more are on their way, or -1 while a tier is being searched.
    """

    coming = 0

    def __init__(
        self, pool: str, length: int, offsets: dict[Space, NDArray[np.int64]], lease: Lease | None
    ) -> None:
        self.pool, self._length, self.offsets, self.lease = pool, length, offsets, lease
        self.tiers: Ranges = {}

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Hit of {self._length} keys>"

    def __getitem__(self, part: slice) -> "Hit":
        """Some of the keys, on the same lease: releasing either hit releases both."""
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise BadInput(f"a hit can be cut like hit[start:stop], not by {part!r}")
        start, stop, _ = part.indices(self._length)
        stop, offsets = max(start, stop), {}
        for (space, pages), span in zip(self.offsets.items(), spans([*self.offsets]), strict=True):
            if start % span or stop % span:
                raise BadInput(f"keys {start} to {stop} cut a page of {span} keys in two")
            if space.window and start < stop < self._length:
                raise BadInput(f"this hit has no window ending at {stop}; match the shorter keys")
            skipped = self._length // span - len(pages)
            offsets[space] = pages[max(start // span - skipped, 0) : max(stop // span - skipped, 0)]
        return Hit(self.pool, stop - start, offsets, self.lease)

    def last(self, space: Space, pages: int) -> "Hit":
        """The last `pages` of one space, on the same lease."""
        offsets = self.offsets.get(space, np.empty(0, np.int64))
        if not 0 <= pages <= len(offsets):
            raise BadInput(f"this hit has {len(offsets)} pages in that space, not {pages}")
        return Hit(self.pool, pages, {space: offsets[len(offsets) - pages :]}, self.lease)

    def ticket(self) -> bytes:
        """What another process passes to `Client.redeem`. Release only after it has redeemed."""
        owner, number = (self.lease.owner, self.lease.number) if self.lease else (0, 0)
        offsets = [pages.data for pages in self.offsets.values()]
        ticket = Ticket(self.pool, owner, number, self._length, [*self.offsets], offsets)
        return msgspec.msgpack.encode(ticket)

    def release(self) -> None:
        if self.lease:
            self.lease.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
