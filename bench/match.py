"""match in a pool of a million pages, against a bare ZeroMQ round trip with the same keys"""

import multiprocessing
import time
from collections.abc import Iterator

import numpy as np
import zmq

from kvstore import Cache
from kvstore.replay.daemon import temporary_pool

from .common import Row, medians, new_keys, seconds

PAGES, LONGEST, TURN = 2**20, 16_000, 50


def answer(address: str) -> None:
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind(address)
    while True:
        socket.send_multipart([socket.recv_multipart()[0], b"ok"])


def run() -> Iterator[Row]:
    with (
        temporary_pool(PAGES * 64, PAGES) as pool,
        Cache([np.zeros((TURN, 64), np.uint8)], "bench", pool, timeout=30) as cache,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        sessions = [new_keys(LONGEST) for _ in range(PAGES // LONGEST)]
        for at in range(0, LONGEST, TURN):  # turn by turn, so that a chain's records are scattered
            for keys in sessions:
                parent = keys[at - 1] if at else None
                cache.store(keys[at : at + TURN], range(TURN), parent=parent).wait()
        address = f"ipc://{pool}/bare"
        echo = multiprocessing.get_context("spawn").Process(target=answer, args=[address])
        echo.start()
        socket.connect(address)

        def once(keys: np.ndarray) -> tuple[float, float]:
            data = keys.tobytes()
            bare = seconds(lambda: (socket.send(data), socket.recv()))
            began = time.perf_counter()
            with cache.match(keys) as hit:
                took = time.perf_counter() - began
            assert len(hit) == len(keys)
            cache.lookup([])  # the release is the daemon's work too: keep it out of the baseline
            return bare, took

        try:
            for count, most in (1, None), (2200, 4), (LONGEST, 4):
                bare, ours = medians([once(keys[:count]) for keys in sessions * 8])
                detail = f"{ours * 1e6:.0f} us, bare {bare * 1e6:.0f} us"
                yield Row(f"{count:,} keys", detail, ours / bare, most=most)
        finally:
            echo.kill()
