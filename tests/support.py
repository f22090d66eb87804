"""Real daemons and child processes for the tests."""

import hashlib
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from kvstore import Client
from kvstore.connection import dial
from kvstore.directory import SOCKET

ROOT = Path(__file__).parent.parent
TRACES = ROOT.parent / "shared" / "traces"
needs_traces = pytest.mark.skipif(not TRACES.exists(), reason="no sample traces")


def run(module, *args, **options):
    command = [sys.executable, "-m", module, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@contextmanager
def raw_line(pool, wait_ms=20_000):
    """A line to the daemon on which each call waits until it is done."""
    line = dial(str(pool / SOCKET), wait_ms)
    with line.socket:
        yield line


class Node:
    """A pool directory, its daemon, and the other processes that a test starts."""

    def __init__(self, path):
        self.path, self.daemon, self.children = path, None, []

    def start(self, size="16MiB", *options):
        self.daemon = self.spawn(
            "-m", "kvstore.server", "--pool", self.path, "--size", size, *options
        )
        assert "ready" in self.daemon.stdout.readline(), self.daemon.stderr.read()
        return self

    def kill(self):
        self.daemon.kill()
        self.daemon.wait()

    def spawn(self, *args):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-u", *map(str, args)]
        self.children.append(subprocess.Popen(command, text=True, cwd=ROOT, **pipes))
        return self.children[-1]

    def script(self, code):
        """Run `code` with `POOL` and this module's names. Returns once it has printed `up`."""
        head = f"import kvstore; from tests.support import *; POOL = {str(self.path)!r}\n"
        child = self.spawn("-c", head + textwrap.dedent(code))
        assert child.stdout.readline() == "up\n", child.stderr.read()
        return child

    def status(self):
        with Client(self.path, timeout=20) as client:
            return client.status()

    def close(self):
        for child in self.children:
            child.kill()
            if isinstance(child, subprocess.Popen):  # else a detached daemon
                child.communicate()


def chain(name, count):
    """The first `count` keys of a chain."""
    return np.frombuffer(
        hashlib.shake_128(str(name).encode()).digest(32 * count), np.uint8
    ).reshape(count, 32)


def content(keys, size):
    """The bytes that tests store under each key."""
    return np.tile(keys, (1, size // 32))


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def call(t, ids, extra=0, api_time=1):
    """A WEKA request."""
    sizes = {"in": 64 * len(ids) + extra, "out": 10}
    return {"t": t, "type": "s", "hash_ids": list(ids), "api_time": api_time, **sizes}


def marker(t, *calls, **fields):
    return {"t": t, "type": "subagent", "requests": calls, **fields}


def weka(*requests):
    return {"block_size": 64, "requests": requests}
