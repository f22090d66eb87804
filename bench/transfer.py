"""One round trip through `Cache` and a real daemon, timed beside a plain copy of as many bytes."""

import time
from collections.abc import Callable, Iterator

import torch

from kvstore import Cache

from .common import Row, medians, new_keys, seconds

ROUNDS = 8


def round_trip(
    name: str,
    pool: str,
    layers: list[tuple[torch.Tensor, ...]],
    plain: Callable[[bool], object],
    least: float | None,
) -> Iterator[Row]:
    """`plain(load)` makes the baseline's copy. Every slot is used, in random order."""
    buffers = [buffer for layer in layers for buffer in layer]
    count, device = len(buffers[0]), buffers[0].device
    size = sum(buffer.nbytes for buffer in buffers)
    stored = [torch.empty_like(buffer) for buffer in buffers]
    for data in stored:
        words = data.view(-1)[: data.numel() // 8 * 8].view(torch.int64)
        words.random_(-(2**63), None)

    def once(cache: Cache) -> list[float]:
        keys, source, target = new_keys(count), torch.randperm(count), torch.randperm(count)
        cache.client.flush()
        for buffer, data in zip(buffers, stored, strict=True):
            buffer.copy_(data)
        buffers[-1][-1, -1].item()  # waits for a GPU
        plain_store = seconds(lambda: plain(False))
        store = seconds(lambda: cache.store(keys, source).wait())
        for buffer in buffers:
            buffer.zero_()
        buffers[-1][-1, -1].item()
        plain_load = seconds(lambda: plain(True))
        began = time.perf_counter()
        with cache.match(keys) as hit:
            matched = time.perf_counter()
            loading = cache.load(hit, target)
            start = time.perf_counter() - matched
            loading.wait()
            load = time.perf_counter() - began
        source, target = source.to(device), target.to(device)
        assert all(
            torch.equal(b.index_select(0, target), s.index_select(0, source))
            for b, s in zip(buffers, stored, strict=True)
        )
        return [plain_load, load, plain_store, store, start, matched - began]

    with Cache(layers, "bench", pool, timeout=30) as cache:
        plain_load, load, plain_store, store, start, match = medians(
            [once(cache) for _ in range(ROUNDS)]
        )
    for way, baseline, ours in ("load", plain_load, load), ("store", plain_store, store):
        detail = f"{size / ours / 1e9:.1f} of {size / baseline / 1e9:.1f} GB/s, {ours * 1e3:.1f} ms"
        yield Row(f"{name}: {way}", detail, baseline / ours, least)
    if device.type == "cuda" and least:
        yield Row(
            f"{name}: ms to start", f"after a match of {match * 1e3:.2f} ms", start * 1e3, most=1
        )
