"""The longest that a bystander's lookup takes while another client is at or past each limit."""

import logging
import resource
import tempfile
import time
from contextlib import closing, suppress
from ctypes import c_double
from pathlib import Path

from kvstore import Client, Error, Space
from kvstore import protocol as p
from kvstore.directory import SPACES, Directory
from kvstore.keys import MAX_KEYS, Keys
from kvstore.pool import files
from kvstore.pool.spaces import MAX_SPACES

from ..support import Node, chain, eventually
from ..test_limits import KEY, SPACE, sender, shards, store
from .campaign import processes


def stand_by(pool, longest):
    client = Client(pool, 60)
    while True:
        began = time.perf_counter()
        client.lookup([SPACE], KEY)
        longest.value = max(longest.value, time.perf_counter() - began)
        time.sleep(0.0005)


def requests(pool, client, send):
    """Yields the name of each step, and what it does."""
    many, spaces, crowd = Keys.pack(chain(0, MAX_KEYS)), shards(MAX_SPACES), []
    windows = [Space("m", str(i), 64, window=1) for i in range(p.MAX_LOOKUP_PAGES // MAX_KEYS)]
    over = {"data": bytes(32 * MAX_KEYS + 32), "lengths": b"\1" * (MAX_KEYS + 1)}
    match = {"type": "match", "spaces": [SPACE], "keys": many, "lease": True}
    yield "nothing", lambda: time.sleep(1)
    yield "a store of the most keys", lambda: store(client, spaces[0], many)
    yield "a hit of the most keys", lambda: len(client.match(spaces[:1], many))
    yield "a lookup of the most pages", lambda: len(client.match(windows, many))
    yield "too many keys", lambda: send(match | {"keys": over})
    yield "too many pages", lambda: send(match | {"spaces": windows * 2})
    yield "too many spaces in a lookup", lambda: send(match | {"spaces": spaces, "keys": KEY})
    yield "too large a message", lambda: send(p.Ping(), padding=bytes(p.MAX_MESSAGE))
    for space in spaces:
        store(client, space)
    yield "too many spaces with pages", lambda: store(client, SPACE)
    yield "a status with the most spaces", lambda: len(client.status().spaces)
    with suppress(Error):
        while True:
            crowd.append(Client(pool, 60))
    yield "the most clients, idle", lambda: time.sleep(2)
    yield "too many clients", lambda: Client(pool, 60)


def main(pool):
    logging.disable(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    files.create(directory := Directory.make(pool), 2**27, 2 * MAX_KEYS)
    directory.write(SPACES, shards(MAX_SPACES))
    with closing(Node(pool)) as node, sender(node.start(2**27).path) as send:
        longest = processes.RawValue(c_double)
        processes.Process(target=stand_by, args=(pool, longest), daemon=True).start()
        eventually(lambda: longest.value, 60)
        for name, request in requests(pool, Client(pool, 60), send):
            time.sleep(0.1)
            longest.value, began = 0, time.perf_counter()
            try:
                result = request()
            except (Error, ConnectionError) as error:
                result = error
            own = time.perf_counter() - began
            time.sleep(0.1)
            print(f"{name:30} {own * 1e3:5.0f} ms, others {longest.value * 1e3:6.1f} ms  {result}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="kvstore-limits-") as folder:
        main(Path(folder) / "pool")
