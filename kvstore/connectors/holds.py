"""The hits that are promised to waiting requests."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..client import Client, poll_s
from ..hit import Hit
from ..keys import KeysLike
from ..space import Space
from .patience import Patience

SHARE = 0.25  # of the pool, for all the waiting requests of one server
FRESH_S = 1.0  # after this, a repeated question goes to the pool again, which may have more


@dataclass
class Hold:
    hit: Hit
    lengths: NDArray[np.intp]  # every prefix that can be restored
    question: object
    asked: float
    bytes: int
    idle: int = 0  # calls of `age` since it was last asked for


class Holds:
    """One lease a request. Past the budget, those that were asked for longest ago are let go.

    The latest is always kept: both engines ask about a request again just before they load it.
    `askers` is how many schedulers of this server hold hits of their own.
    """

    def __init__(self, client: Client, askers: int) -> None:
        self._client, self._budget = client, SHARE * client.connection.header.capacity / askers
        self._holds: dict[str, Hold] = {}
        self._bytes = 0
        self._guard = threading.RLock()

    def ask(
        self,
        request: str,
        question: object,
        spaces: Sequence[Space],
        keys: Callable[[], KeysLike],
        windows: list[int] | None = None,
        patience: Patience | None = None,
    ) -> Hold:
        """`question` tells whether the keys and spaces are those of the last call."""
        with self._guard:
            now, hold = time.monotonic(), self._holds.get(request)
            fresh = poll_s(now - patience.began) if patience and patience.waiting else FRESH_S
            if hold and hold.question == question and now - hold.asked < fresh:
                self._holds[request], hold.idle = self._holds.pop(request), 0
                return hold
            hit, lengths = self._client.match_all(spaces, keys(), request, windows)
            size = sum(len(pages) * space.room for space, pages in hit.offsets.items())
            self.drop(request)
            while self._holds and self._bytes + size > self._budget:
                self.drop(next(iter(self._holds)))
            self._bytes += size
            hold = self._holds[request] = Hold(hit, lengths, question, now, size)
            return hold

    def take(self, request: str) -> Hold | None:
        """The caller now has to release its hit."""
        with self._guard:
            if hold := self._holds.pop(request, None):
                self._bytes -= hold.bytes
            return hold

    def drop(self, request: str) -> None:
        if hold := self.take(request):
            hold.hit.release()

    def age(self, limit: int) -> None:
        """Drop what no one has asked for during `limit` calls of this."""
        with self._guard:
            for request, hold in list(self._holds.items()):
                hold.idle += 1
                if hold.idle > limit:
                    self.drop(request)

    def clear(self) -> None:
        self.age(0)
