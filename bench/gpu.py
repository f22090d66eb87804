"""GPU loads (from match to done) and stores, against one contiguous pinned copy"""

from collections.abc import Iterator
from functools import partial

import torch
from triton.testing import do_bench

from kvstore.replay.daemon import temporary_pool

from .common import Row
from .transfer import round_trip

LONG, SHORT = 141_824, 4096
SHAPES = {  # tokens in a page, layers, and the bytes of a layer's pieces
    "MLA": (64, 61, [73_728]),
    "DSA": (64, 61, [41_984, 8448]),
    "GQA": (16, 80, [4096, 4096]),
    "4-byte aligned": (64, 61, [41_984, 132]),
    "unaligned": (64, 16, [41_985]),
}
CASES = [(name, LONG, 0.9) for name in ("MLA", "DSA", "GQA")]
CASES += [(name, SHORT, None) for name in ("MLA", "DSA", "GQA")]
CASES += [(name, LONG, None) for name in ("4-byte aligned", "unaligned")]


def ceilings(memory: torch.Tensor) -> Iterator[Row]:
    """The two rates that the replayer's profiles start from."""
    matrix, halves = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda"), memory.chunk(2)
    ms = do_bench(lambda: matrix @ matrix, return_mode="median")
    yield Row("bf16 matrix product, TFLOP/s", torch.cuda.get_device_name(), 2 * 8192**3 / ms / 1e9)
    ms = do_bench(lambda: halves[0].copy_(halves[1]), return_mode="median")
    yield Row("copy within the GPU, TB/s", "read and written", memory.nbytes / ms / 1e9)


def run() -> Iterator[Row]:
    if not torch.cuda.is_available():
        return
    capacity = 10 * 2**30
    host = torch.empty(capacity, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device="cuda").random_()
    empty = partial(torch.empty, dtype=torch.uint8, device="cuda")

    def plain(size: int, load: bool) -> None:
        to, source = (device, host) if load else (host, device)
        to[:size].copy_(source[:size])

    yield from ceilings(device)
    with temporary_pool(capacity) as pool:
        for name, tokens, least in CASES:
            page_size, depth, pieces = SHAPES[name]
            count = tokens // page_size
            layers = [tuple(empty(count, piece) for piece in pieces) for _ in range(depth)]
            copy = partial(plain, count * depth * sum(pieces))
            yield from round_trip(f"{name}, {tokens:,} tokens", pool, layers, copy, least)
