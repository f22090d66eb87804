"""The daemon's end of a tier. The tier has a process of its own, so that neither its waits nor its
crashes reach the daemon, and is started again whenever it ends."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from . import messages as m

BACKLOG_BYTES = 64 * 2**20  # of keys that wait for the process; more are dropped
RESTART_S = 1.0
REPEAT_S = 60.0  # between two lines of its log that differ only in their numbers


class Link:
    """flushes: as in `Flush`. applied: the last of them that the tier has had, by its `place`."""

    def __init__(
        self,
        name: str,
        pool: Path,
        options: dict[str, Any],
        flushes: dict[str, int],
        applied: dict[str, int],
    ) -> None:
        self.name, self.shared = name, "address" in options
        self.place = f"{name} {options['address' if self.shared else 'folder']}"
        self.flushes, self.applied = flushes, applied.get(self.place, 0)
        self.report: m.Report | None = None  # none while the process is not serving
        self.news: deque[m.Progress] = deque()
        self.heard, self.tried = 0.0, False  # tried: its first process has served, or ended
        self.starts = self._queued = self._sent = 0
        self._command = [sys.executable, "-m", f"{__package__}.worker", str(pool.absolute()), name]
        self._command.append(json.dumps(options))
        self._orders: SimpleQueue[bytes] = SimpleQueue()
        self._stopping, self._said = threading.Event(), dict[bytes, float]()
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def send(self, order: m.Order) -> bool:
        """Never waits."""
        if isinstance(order, m.Put | m.Fetch) and self._queued - self._sent > BACKLOG_BYTES:
            return False
        self._orders.put(data := m.encode(order))
        self._queued += len(data)
        return True

    def flush(self, flushes: dict[str, int]) -> None:
        self.flushes = flushes
        self.send(m.Flush(flushes, self.applied))

    def stop(self) -> None:
        self._stopping.set()
        self.send(m.Stop())

    def close(self) -> None:
        self._stopping.set()
        if process := self._process:
            process.kill()
            self._thread.join(1)

    def _supervise(self) -> None:
        while not self._stopping.wait(self.starts and RESTART_S):
            self.starts += 1
            with suppress(OSError):
                self._run(*Pipe())
            self.tried = True

    def _run(self, ours: Connection, theirs: Connection) -> None:
        with ours, theirs:
            self._process = process = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,  # not ours, which a daemon that detaches lets go
                stderr=subprocess.STDOUT,
                cwd=Path(__file__).parents[2],  # where -m finds this same kvstore
            )
            theirs.close()
            threading.Thread(target=self._relay, args=[process.stdout], daemon=True).start()
            feeder = threading.Thread(target=self._feed, args=[ours], daemon=True)
            feeder.start()
            self._listen(ours)
            process.kill()
            process.wait()
            self._orders.put(b"")
            feeder.join()

    def _relay(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                now, kind = time.monotonic(), re.sub(rb"\b[0-9a-f]+\b", b"", line)
                self._said = {old: at for old, at in self._said.items() if now - at < REPEAT_S}
                if self._said.setdefault(kind, now) == now:
                    with suppress(OSError):
                        os.write(2, line)

    def _feed(self, pipe: Connection) -> None:
        data = m.encode(m.Flush(self.flushes, self.applied))
        while data:
            with suppress(OSError):
                pipe.send_bytes(data)
            self._sent += len(data := self._orders.get())

    def _listen(self, pipe: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                news, self.heard = m.decode_news(pipe.recv_bytes()), time.monotonic()
                if isinstance(news, m.Report):
                    self.applied, self.report, self.tried = news.flushed, news, True
                else:
                    self.news.append(news)
        self.report = None
