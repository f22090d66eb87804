"""The daemon's life: take over a directory, then serve its socket from one thread."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..directory import HEADER, Directory, PathLike
from ..errors import BadInput, Error
from ..locks import DAEMON, Locks, seize_directory
from ..pool import files
from ..pool.eviction import POLICIES
from ..pool.pool import Pool
from ..protocol import Status
from ..tiers.lower import Lower
from ..tiers.tier import tier_class
from .listener import Listener
from .service import Service

TICK_S = 0.1
STUCK_S = 2.0  # on one request: the health check then fails


@dataclass(frozen=True)
class Serving:
    """What may differ from one daemon of a pool to the next."""

    eviction: str = POLICIES[0]
    quotas: dict[str, int] = field(default_factory=dict)
    tiers: dict[str, dict[str, Any]] = field(default_factory=dict)
    metrics: tuple[str, int] | None = None
    client_clock: bool = False


class Daemon:
    def __init__(
        self,
        path: PathLike,
        size: int | None,
        max_pages: int | None,
        group: str | None,
        serving: Serving,
        hugetlbfs: str | None = None,
    ) -> None:
        self._serving, self._busy, self.metrics = serving, threading.Lock(), None
        self._directory = directory = (
            Directory(path) if size is None else Directory.make(path, group)
        )
        if size is None:
            directory.header()
        self._locks = locks = Locks.of(directory, create=True)
        if not (seize_directory(directory) and locks.seize(DAEMON)):
            raise Error(
                f"another kvstore-server is already running on {path}; "
                "stop it first, or choose another --pool"
            )
        new = not directory.file(HEADER).exists()
        try:
            if serving.metrics:
                from .metrics import Metrics

                self.metrics = Metrics(*serving.metrics, self._status)
            for name, options in serving.tiers.items():
                tier_class(name).prepare(**options)
            if new and size is not None:
                files.create(directory, size, max_pages, hugetlbfs=hugetlbfs)
        except BaseException:
            if new:
                with suppress(Error):
                    files.destroy(path)
            raise
        header, arena = directory.header(), directory.huge_arena()
        for option, asked, has in (
            ("--size", size, header.capacity),
            ("--max-pages", max_pages, header.max_pages),
            ("--hugetlbfs", hugetlbfs and Path(hugetlbfs).resolve(), arena and arena.parent),
        ):
            if asked not in (None, has):
                raise BadInput(
                    f"the pool at {path} was made with {option} {has or 'unset'}, not {asked}; "
                    f"leave {option} out to keep its pages, "
                    f"or free it with: kvstore destroy --pool {path}"
                )
        self.pool = Pool(directory, serving.eviction, serving.quotas)

    def serve(self, ready: Callable[[], object], stopping: Callable[[], bool]) -> None:
        directory, serving = self._directory, self._serving
        with (
            closing(Listener(directory)) as listener,
            closing(Lower(directory, serving.tiers)) as lower,
        ):
            self._service = Service(self.pool, self._locks, lower, serving.client_clock)
            if self.metrics:
                self.metrics.start()
            started = lower.started()  # the tiers are clients, so they need answers too
            self._answer_all(listener, lambda: started() or stopping())
            ready()
            self._answer_all(listener, stopping)
            self._answer_all(listener, lower.stop())

    def _answer_all(self, listener: Listener, stopping: Callable[[], bool]) -> None:
        reaped = 0.0
        while not stopping():
            if (now := time.monotonic()) - reaped >= TICK_S:
                if self._locks.removed:
                    raise Error(
                        f"the pool at {self._directory.path} was removed; "
                        "start kvstore-server again, and then restart the engines"
                    )
                with self._busy:
                    self._service.reap(reaped := now)
            listener.serve(self._answer, TICK_S)

    def _answer(self, message: memoryview) -> bytes | None:
        with self._busy:
            reply = self._service.handle(message, now := time.monotonic())
        if reply and self.metrics:
            self.metrics.observe(self._service.answered, time.monotonic() - now)
        return reply

    def _status(self) -> Status | None:
        """From another thread."""
        if not self._busy.acquire(timeout=STUCK_S):
            return None
        try:
            return self._service.status()
        finally:
            self._busy.release()
