"""The daemon's life: take over a directory, then serve its socket from one thread."""

import resource
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zmq

from ..directory import HEADER, SOCKET, Directory, PathLike
from ..errors import BadInput, Error
from ..locks import DAEMON, Locks, seize_directory
from ..pool import files
from ..pool.eviction import POLICIES
from ..pool.pool import Pool
from ..protocol import MAX_MESSAGE, Status
from ..tiers.lower import Lower
from ..tiers.tier import tier_class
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
        path, serving = self._directory.file(SOCKET), self._serving
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # each client takes one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
            socket.linger, socket.maxmsgsize = 0, MAX_MESSAGE
            socket.rcvtimeo = int(TICK_S * 1000)
            socket.bind(f"ipc://{path}")
            self._directory.share(SOCKET)
            with closing(Lower(self._directory, serving.tiers)) as lower:
                self._service = Service(self.pool, self._locks, lower, serving.client_clock)
                if self.metrics:
                    self.metrics.start()
                started = lower.started()  # the tiers are clients, so they need answers too
                self._answer_all(socket, lambda: started() or stopping())
                ready()
                self._answer_all(socket, stopping)
                self._answer_all(socket, lower.stop())
            path.unlink(missing_ok=True)

    def _answer_all(self, socket: "zmq.Socket[bytes]", stopping: Callable[[], bool]) -> None:
        service, reaped = self._service, 0.0
        while not stopping():
            if (now := time.monotonic()) - reaped >= TICK_S:
                if self._locks.removed:
                    raise Error(
                        f"the pool at {self._directory.path} was removed; "
                        "start kvstore-server again, and then restart the engines"
                    )
                with self._busy:
                    service.reap(reaped := now)
            try:
                sender = socket.recv()
            except zmq.Again:
                continue
            while (frame := socket.recv(copy=False)).more:  # our clients send just one
                pass
            with self._busy:
                reply = service.handle(frame.buffer, now := time.monotonic())
            if reply:
                socket.send(sender, zmq.SNDMORE)
                socket.send(reply)
                if self.metrics:
                    self.metrics.observe(service.answered, time.monotonic() - now)

    def _status(self) -> Status | None:
        """From another thread."""
        if not self._busy.acquire(timeout=STUCK_S):
            return None
        try:
            return self._service.status()
        finally:
            self._busy.release()
