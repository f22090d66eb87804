"""Copies for buffers on a GPU: the kernel reads and writes the arena itself, on side streams."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ..kernels import gather
from ..kernels import pack as packing
from ..space import ALIGN, PACKED, RAW, decode
from . import driver
from .arena import Arena
from .dma import Dma, Part
from .layout import Layout
from .mover import LANES, Flags, Ints, Loading, Slots, layer_groups

STAGED = 2  # beside the encodings: a raw page that the copy engine brings


class GpuMover:
    def __init__(self, layout: Layout, arena: Arena, dma: bool, pack: bool) -> None:
        self._layout, self._arena = layout, arena
        self._device = device = torch.device(layout.device)
        table, packed_bytes = packing.plan(layout.table, layout.bf16)
        gains = packed_bytes + ALIGN <= layout.page_bytes
        aligned = layout.table[layout.bf16, 4].all()  # or pages of one space would differ
        self.packed_bytes = packed_bytes if pack and gains and aligned else 0
        encodings = [(gather, layout.table), *[(packing, table)] * bool(self.packed_bytes)]
        with torch.cuda.device(device):
            self._shifts = driver.register(arena)
            self._lanes = [torch.cuda.Stream(priority=-1) for _ in range(LANES)]
            self._stores = torch.cuda.Stream()
            self._tables = [torch.from_numpy(each).to(device) for _, each in encodings]
            self._gather, self._scatter = (
                [
                    module.build(pieces, layout.dims, layout.alignment, load)
                    for (module, _), pieces in zip(encodings, self._tables, strict=True)
                ]
                for load in (True, False)
            )
            self._dma = Dma(layout, arena) if dma else None
            if dma:
                self.prepare_shuttles()
            # Fill torch's caching allocators, so that a request need not ask the driver for memory.
            for stream in *self._lanes, self._stores:
                with torch.cuda.stream(stream):
                    for bits in range(min(layout.slots, 2**17).bit_length() + 1):
                        self._upload(*np.zeros((2, 1 << bits), np.int64))
            torch.cuda.synchronize()

    def load(self, places: Ints, slots: Slots, layers: range, lane: int) -> Loading:
        stream, ready = self._lanes[lane], self.mark()
        groups = layer_groups(layers, len(slots) * self._layout.bytes_in(layers))
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            if self._dma:
                parts_for = partial(self._parts, places, slots, ready)
                return self._dma.load(places, groups, stream, ready, parts_for)
            events = self._copy(self._parts(places, slots, ready), stream, groups, ready)

        def wait_layer(layer: int, device: torch.device = self._device) -> None:
            events[layer - layers.start].wait(torch.cuda.current_stream(device))

        return Loading(lambda: self._sleep_until(events[-1]), wait_layer)

    def _parts(
        self, places: Ints, slots: Slots, ready: Any, staged: Flags | None = None
    ) -> list[Part]:
        """One for each kernel that has pages to load. That of the `staged` comes last."""
        if staged is None and not self.packed_bytes:
            return [Part(self._gather[RAW], self._pages(places, slots, None, ready))]
        (offsets, kinds), kernels = decode(places), dict(enumerate(self._gather))
        if staged is not None:
            kinds[staged], kernels[STAGED] = STAGED, self._staged[True]
        return [
            Part(kernel, self._pages(offsets, slots, which, ready), (0,) * (kind == PACKED))
            for kind, kernel in kernels.items()
            if len(which := np.flatnonzero(kinds == kind))
        ]

    def mark(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event()

    def follow(self, mark: Any) -> None:
        torch.cuda.current_stream(self._device).wait_event(mark)

    def reached(self, mark: Any, wait: bool) -> bool:
        if wait:
            self._sleep_until(mark)
        return bool(mark.query())

    def on_host(self, slots: Slots, after: Any) -> Ints:
        if not isinstance(slots, torch.Tensor):
            return np.asarray(slots)
        self._sleep_until(after)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stores):
            return slots.cpu().numpy()

    def store(
        self, offsets: Ints, slots: Ints, layers: range, after: Any, encoding: int
    ) -> Callable[[], Flags | None]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stores):
            part, flags = Part(self._scatter[encoding], self._upload(offsets, slots)), None
            if encoding == PACKED:  # the kernel sets these, as it does the arena's bytes
                flags = torch.zeros(len(slots), dtype=torch.int32, device="cpu", pin_memory=True)
                part = part._replace(more=(flags.data_ptr(),))
            event = self._copy([part], self._stores, [layers], after)[-1]

        def finish() -> Flags | None:
            self._sleep_until(event)
            return None if flags is None else flags.numpy() != 0

        return finish

    def prepare_shuttles(self) -> None:
        with torch.cuda.device(self._device):
            _ = self._staged

    @cached_property
    def _staged(self) -> list[gather.Kernel]:
        """From slots to memory on the GPU, and back."""
        shape = self._tables[RAW], self._layout.dims, self._layout.alignment
        return [gather.build_staged(*shape, load) for load in (False, True)]

    def on_device(self, slots: Slots) -> Slots:
        if isinstance(slots, torch.Tensor):
            slots.record_stream(torch.cuda.current_stream(self._device))  # the caller may free it
            return slots.to(self._device, torch.int64, copy=True).contiguous()
        with torch.cuda.device(self._device):
            return self._upload(np.zeros_like(slots), slots)[1]

    def shuttle(self, address: int, slots: Slots, layers: range, load: bool) -> None:
        layout, stream = self._layout, torch.cuda.current_stream(self._device)
        where = address - layout.starts[layers.start], layout.bytes_in(layers)
        rows = layout.rows[layers.start], layout.rows[layers.stop]
        for used in slots, self._tables[RAW]:  # as closing the cache does not wait for this
            used.record_stream(stream)
        with torch.cuda.device(self._device):
            self._staged[load](stream.cuda_stream, slots.data_ptr(), *where, len(slots), *rows)

    def _copy(
        self, parts: list[Part], stream: Any, groups: Iterable[range], after: Any
    ) -> list[Any]:
        """Launch each group of layers. Returns an event for each layer, already recorded."""
        events: list[Any] = []
        rows, handle = self._layout.rows, stream.cuda_stream
        launches = [(kernel, (at.data_ptr(), *more, at.shape[1])) for kernel, at, more in parts]
        stream.wait_event(after)
        try:
            for group in groups:
                for kernel, arguments in launches:
                    kernel(handle, *arguments, rows[group.start], rows[group.stop])
                events += [stream.record_event(torch.cuda.Event(blocking=True))] * len(group)
        except BaseException:
            stream.synchronize()  # the caller is about to give up the lease
            raise
        return events

    def _sleep_until(self, event: Any) -> None:
        with torch.cuda.device(self._device):  # or a new thread takes a context on GPU 0
            event.synchronize()

    def _pages(self, offsets: Ints, slots: Slots, which: Ints | None, ready: Any) -> torch.Tensor:
        """The table of all pages, or of some, made on the current stream."""
        offsets = offsets if which is None else offsets[which]
        if not isinstance(slots, torch.Tensor):
            return self._upload(offsets, slots if which is None else slots[which])
        pages = self._upload(offsets, 0 if which is None else which)
        self.follow(ready)
        pages[1].copy_(slots if which is None else slots[pages[1]])
        slots.record_stream(torch.cuda.current_stream(self._device))
        return pages

    def _upload(self, offsets: Ints, slots: Ints | int) -> torch.Tensor:
        """Each page's address and slot. torch frees both copies in stream order."""
        pages = torch.empty((2, len(offsets)), dtype=torch.int64, device="cpu", pin_memory=True)
        rows = pages.numpy()
        rows[0], rows[1] = offsets + self._shifts[offsets // self._arena.part_bytes], slots
        return pages.to(self._device, non_blocking=True)
