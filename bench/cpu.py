"""CPU loads (from match to done) and stores of 1 GiB, against one page-aligned memcpy"""

import ctypes
import mmap
from collections.abc import Iterator

import numpy as np
import torch

from kvstore.replay.daemon import temporary_pool

from .common import Row
from .transfer import round_trip

SIZE, LAYERS = 2**30, 32
PIECES = {1031: None, 4096: 0.5, 8448: None, 65_536: 0.8, 73_728: 0.8, 2**20: 0.8}


def run() -> Iterator[Row]:
    ends = [np.frombuffer(mmap.mmap(-1, SIZE), np.uint8) for _ in range(2)]
    for end in ends:
        end[:] = 1
    with temporary_pool(SIZE + SIZE // 16) as pool:
        for piece, least in PIECES.items():
            count = SIZE // (LAYERS * piece)
            layers = [(torch.empty(count, piece, dtype=torch.uint8),) for _ in range(LAYERS)]

            def plain(load: bool, size: int = count * LAYERS * piece) -> None:
                ctypes.memmove(ends[load].ctypes.data, ends[not load].ctypes.data, size)

            yield from round_trip(f"{piece:,}-byte pieces", pool, layers, plain, least)
