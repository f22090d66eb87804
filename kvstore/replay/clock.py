"""Running on the wall clock, or on virtual time, which jumps where the loop would sleep."""

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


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


def now() -> float:
    return asyncio.get_running_loop().time()


def complete(
    work: Coroutine[Any, Any, T], loop: Callable[[], asyncio.AbstractEventLoop] | None = None
) -> T:
    """Run it on a new loop. If tasks fail, the first error is raised as it is."""
    try:
        with asyncio.Runner(loop_factory=loop) as runner:
            return runner.run(work)
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
    raise error
