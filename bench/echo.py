"""The baseline of a lookup: a ZeroMQ round trip to a process that does nothing with the keys."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import zmq

from .common import seconds

SERVER = """
import sys, zmq
socket = zmq.Context().socket(zmq.ROUTER)
socket.bind(sys.argv[1])
socket.rcvtimeo = 600_000  # it ends by itself if its parent is killed
while True:
    socket.send_multipart([socket.recv_multipart()[0], b"ok"])
"""


@contextmanager
def server() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/echo"
        with subprocess.Popen([sys.executable, "-c", SERVER, address]) as process:
            try:
                yield address
            finally:
                process.kill()


@contextmanager
def client(address: str, keys: int) -> Iterator[Callable[[], float]]:
    """Gives the call that times one round trip."""
    data = bytes(32 * keys)
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(address)
        yield lambda: seconds(lambda: (socket.send(data), socket.recv()))
