"""Copies for buffers on a GPU: the kernel reads and writes the arena itself, on side streams."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..kernels import gather
from . import driver
from .arena import Arena
from .layout import Layout
from .mover import Ints, Loading, Slots

GROUP_BYTES = 4 * 2**20  # less than this is not worth a launch of its own
GROUP_LAYERS = 8


def layer_groups(layers: range, layer_bytes: int) -> Iterator[range]:
    """Groups of 1, 1, 2, 4, 8, 8... layers: the first come soon, and launches stay few."""
    start, least = layers.start, -(-GROUP_BYTES // max(layer_bytes, 1))
    while start < layers.stop:
        size = max(least, min(start - layers.start, GROUP_LAYERS))
        yield range(start, start := min(start + size, layers.stop))


class GpuMover:
    def __init__(self, layout: Layout, arena: Arena) -> None:
        self._layout, self._arena = layout, arena
        self._device = device = torch.device(layout.device)
        with torch.cuda.device(device):
            self._shifts = driver.register(arena)
            self._pieces = torch.from_numpy(layout.table).to(device)
            self._loads, self._stores = torch.cuda.Stream(priority=-1), torch.cuda.Stream()
            self._gather, self._scatter = (
                gather.build(self._pieces, layout.dims, layout.alignment, load)
                for load in (True, False)
            )
            # Fill torch's caching allocators, so that a request need not ask the driver for memory.
            for stream in self._loads, self._stores:
                with torch.cuda.stream(stream):
                    for bits in range(min(layout.slots, 2**17).bit_length() + 1):
                        self._upload(*np.zeros((2, 1 << bits), np.int64))
            torch.cuda.synchronize()

    def load(self, offsets: Ints, slots: Slots, layers: range) -> Loading:
        layout, stream, ready = self._layout, self._loads, self.mark()
        groups = layer_groups(layers, len(slots) * layout.page_bytes // len(layout.layers))
        events = self._copy(self._gather, stream, offsets, slots, groups, ready)

        def wait_layer(layer: int, device: torch.device = self._device) -> None:
            events[layer - layers.start].wait(torch.cuda.current_stream(device))

        return Loading(lambda: self._sleep_until(events[-1]), wait_layer)

    def mark(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event()

    def store(self, offsets: Ints, slots: Slots, which: Ints, layers: range, after: Any) -> None:
        if isinstance(slots, torch.Tensor):
            self._sleep_until(after)
            with torch.cuda.device(self._device), torch.cuda.stream(self._stores):
                slots = slots.cpu().numpy()
        events = self._copy(self._scatter, self._stores, offsets, slots[which], [layers], after)
        self._sleep_until(events[-1])

    def _copy(
        self,
        kernel: gather.Launch,
        stream: Any,
        offsets: Ints,
        slots: Slots,
        groups: Iterable[range],
        after: Any,
    ) -> list[Any]:
        """Launch each group of layers. Returns an event for each layer, already recorded."""
        events: list[Any] = []
        rows, count, handle = self._layout.rows, len(slots), stream.cuda_stream
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            unread = isinstance(slots, torch.Tensor)
            pages = self._upload(offsets, 0 if unread else slots)
            stream.wait_event(after)
            if unread:
                pages[1].copy_(slots)
                slots.record_stream(stream)
            try:
                for group in groups:
                    kernel(pages.data_ptr(), count, rows[group.start], rows[group.stop], handle)
                    events += [stream.record_event(torch.cuda.Event(blocking=True))] * len(group)
            except BaseException:
                stream.synchronize()  # the caller is about to give up the lease
                raise
        return events

    def _sleep_until(self, event: Any) -> None:
        with torch.cuda.device(self._device):  # or a new thread takes a context on GPU 0
            event.synchronize()

    def _upload(self, offsets: Ints, slots: Ints | int) -> torch.Tensor:
        """Each page's address and slot. torch frees both copies in stream order."""
        pages = torch.empty((2, len(offsets)), dtype=torch.int64, device="cpu", pin_memory=True)
        rows = pages.numpy()
        rows[0], rows[1] = offsets + self._shifts[offsets // self._arena.part_bytes], slots
        return pages.to(self._device, non_blocking=True)
