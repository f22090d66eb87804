"""The daemon's life: take over a directory, then serve its socket from one thread."""

import time
from collections.abc import Callable
from contextlib import suppress

import zmq

from ..directory import HEADER, SOCKET, Directory, PathLike
from ..errors import BadInput, Error
from ..locks import DAEMON, Locks
from ..pool import files
from ..pool.pool import Pool
from ..protocol import MAX_MESSAGE
from .service import Service

TICK_S = 0.1


class Daemon:
    def __init__(
        self, path: PathLike, size: int | None, max_pages: int | None, group: str | None
    ) -> None:
        self._directory = directory = (
            Directory(path) if size is None else Directory.make(path, group)
        )
        if size is None:
            directory.header()
        locks = Locks.of(directory, create=True)
        if not locks.seize(DAEMON):
            raise Error(
                f"another kvstore-server is already running on {path}; "
                "stop it first, or choose another --pool"
            )
        if size is not None and not directory.file(HEADER).exists():
            try:
                files.create(directory, size, max_pages)
            except BaseException:
                with suppress(Error):
                    files.destroy(path)
                raise
        header = directory.header()
        for option, asked, has in (
            ("--size", size, header.capacity),
            ("--max-pages", max_pages, header.max_pages),
        ):
            if asked not in (None, has):
                raise BadInput(
                    f"the pool at {path} was made with {option} {has}, not {asked}; leave {option} "
                    f"out to keep its pages, or free it with: kvstore destroy --pool {path}"
                )
        self.pool = Pool(directory)
        self._service = Service(self.pool, locks)

    def serve(self, ready: Callable[[], object], stopping: Callable[[], bool]) -> None:
        path, service = self._directory.file(SOCKET), self._service
        with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
            socket.linger, socket.maxmsgsize = 0, MAX_MESSAGE
            socket.rcvtimeo = int(TICK_S * 1000)
            socket.bind(f"ipc://{path}")
            self._directory.share(SOCKET)
            ready()
            reaped = 0.0
            while not stopping():
                if (now := time.monotonic()) - reaped >= TICK_S:
                    service.reap(reaped := now)
                try:
                    sender = socket.recv()
                except zmq.Again:
                    continue
                while (frame := socket.recv(copy=False)).more:  # our clients send just one
                    pass
                if reply := service.handle(frame.buffer, time.monotonic()):
                    socket.send(sender, zmq.SNDMORE)
                    socket.send(reply)
            path.unlink(missing_ok=True)
