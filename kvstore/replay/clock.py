"""An asyncio loop on virtual time: where it would sleep, its clock jumps."""

import asyncio
import selectors
from typing import Any


class _Jumps(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("every task waits for another, and no timer is set")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._jumps = _Jumps()
        super().__init__(self._jumps)
        self._clock_resolution = 1e-6  # a float cannot count nanoseconds after some months

    def time(self) -> float:
        return self._jumps.now
