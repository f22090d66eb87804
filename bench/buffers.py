"""An engine's KV buffers with known contents, and the plain copy that is the baseline."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import gcd

import numpy as np
import torch

from .common import seconds
from .shapes import Case, Group

Slots = list[np.ndarray]  # for each group
Allocate = Callable[[Group, int], list[torch.Tensor]]  # a [slots, bytes] tensor for each piece
WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def finish(device: str) -> None:
    """Wait for the current stream, and for no other."""
    event = torch.get_device_module(device).Event()
    event.record()
    event.synchronize()


@contextmanager
def _one_thread() -> Iterator[None]:
    """torch's threads spin for milliseconds after their work, and would slow what is timed next."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Buffers:
    """Slots for one case, and for `spare` more pages. The values are normal, in bf16.

    Each tensor's contents are another stretch of one sample, so checking needs no second copy.
    """

    def __init__(self, case: Case, device: str, allocate: Allocate, spare: int = 0) -> None:
        self.case, self.device, self._spare = case, device, spare
        self.groups = [
            allocate(group, group.pages(case.pages) + (spare and group.pages(spare)))
            for group in case.shape.groups
        ]
        self._tensors = [(g, t) for g, tensors in enumerate(self.groups) for t in tensors]
        self._random, self._shift = np.random.default_rng(0), 0
        size = max(t.nbytes for _, t in self._tensors) + 16 * (len(self._tensors) + 64)
        self._sample = torch.randn(size // 2, device=device).bfloat16().view(torch.uint8)

    def layers(self, g: int) -> dict[int, tuple[torch.Tensor, ...]]:
        tensors, layers = iter(self.groups[g]), self.case.shape.groups[g].layers
        return {i: tuple(next(tensors) for _ in pieces) for i, pieces in layers.items()}

    def slots(self) -> Slots:
        """The case's slots, in a new random order."""
        return [self._random.permutation(g.pages(self.case.pages)) for g in self.case.shape.groups]

    def spare_slots(self) -> Slots:
        return [
            g.pages(self.case.pages) + self._random.permutation(g.pages(self._spare))
            for g in self.case.shape.groups
        ]

    @_one_thread()
    def fill(self) -> None:
        """Other contents than last time, which `check` expects from now on."""
        self._shift = (self._shift + 1) % 64
        for i, (_, tensor) in enumerate(self._tensors):
            tensor.copy_(self._contents(i))
        finish(self.device)

    @_one_thread()
    def wipe(self) -> None:
        for _, tensor in self._tensors:
            tensor.zero_()
        finish(self.device)

    @_one_thread()
    def check(self, source: Slots, target: Slots) -> None:
        """Slots `target` hold every byte that `fill` put in slots `source`."""
        sent, got = ([torch.from_numpy(s).to(self.device) for s in x] for x in (source, target))
        for i, (g, tensor) in enumerate(self._tensors):
            word = WORDS[gcd(8, tensor.shape[1], tensor.stride(0), tensor.storage_offset())]
            wanted = self._contents(i).view(word).index_select(0, sent[g])
            if not torch.equal(tensor.view(word).index_select(0, got[g]), wanted):
                raise AssertionError(f"wrong bytes were loaded into tensor {i}")

    def _contents(self, i: int) -> torch.Tensor:
        tensor = self._tensors[i][1]
        return self._sample[16 * (i + self._shift) :][: tensor.nbytes].view(tensor.shape)


class PlainCopy:
    """Contiguous copies from or to pinned memory; on a CPU, `memcpy` on one thread."""

    def __init__(self, size: int, device: str) -> None:
        self._size, self._device = size, device
        part = min(size, 2**28 if device == "cpu" else 2**30)  # far larger than any cache
        host = torch.empty(part + 4096, dtype=torch.uint8, pin_memory=device != "cpu").fill_(1)
        ends = torch.ones_like(host, device=device), host
        self._ends = [end[-end.data_ptr() % 4096 :][:part] for end in ends]

    def seconds(self, load: bool) -> float:
        to, source = self._ends if load else self._ends[::-1]
        lengths = [min(len(to), self._size - at) for at in range(0, self._size, len(to))]
        parts = [(to[:length], source[:length]) for length in lengths]

        def copy() -> None:
            for to, source in parts:
                if self._device == "cpu":
                    np.copyto(to.numpy(), source.numpy())
                else:
                    to.copy_(source, non_blocking=True)
            finish(self._device)

        return seconds(copy)
