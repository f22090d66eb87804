"""The daemon's end of a tier. The tier has a process of its own, so that neither its waits nor its
crashes reach the daemon, and is started again whenever it ends."""

import json
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from . import messages as m

BACKLOG_BYTES = 64 * 2**20  # of keys that wait for the process; more are dropped
RESTART_S = 1.0


class Link:
    def __init__(self, name: str, pool: Path, options: dict[str, Any], flush: m.Flush) -> None:
        self.name, self.flush = name, flush
        self.report: m.Report | None = None  # none while the process is not serving
        self.news: deque[m.Progress] = deque()
        self.starts = self._queued = self._sent = 0
        self._command = [sys.executable, "-m", f"{__package__}.worker", str(pool.absolute()), name]
        self._command.append(json.dumps(options))
        self._orders: SimpleQueue[bytes] = SimpleQueue()
        self._stopping = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()

    def send(self, order: m.Put | m.Fetch | m.Flush) -> bool:
        """Never waits. A process that is yet to start is sent `flush` first."""
        if isinstance(order, m.Flush):
            self.flush = order
        elif self._queued - self._sent > BACKLOG_BYTES:
            return False
        self._orders.put(data := m.encode(order))
        self._queued += len(data)
        return True

    def close(self) -> None:
        self._stopping.set()
        if process := self._process:
            process.terminate()
            self._thread.join(5)
            process.kill()

    def _supervise(self) -> None:
        while not self._stopping.wait(self.starts and RESTART_S):
            self.starts += 1
            ours, theirs = Pipe()
            with ours, suppress(OSError):
                with theirs:
                    home = Path(__file__).parents[2]  # where -m finds this same kvstore
                    self._process = subprocess.Popen(self._command, stdin=theirs.fileno(), cwd=home)
                feeder = threading.Thread(target=self._feed, args=[ours], daemon=True)
                feeder.start()
                self._listen(ours)
                self._process.kill()
                self._process.wait()
                self._orders.put(b"")
                feeder.join()

    def _feed(self, pipe: Connection) -> None:
        data = m.encode(self.flush)
        while data:
            with suppress(OSError):
                pipe.send_bytes(data)
            self._sent += len(data := self._orders.get())

    def _listen(self, pipe: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                if isinstance(news := m.decode_news(pipe.recv_bytes()), m.Report):
                    self.report = news
                else:
                    self.news.append(news)
        self.report = None
