"""Copies for buffers on a GPU: the kernel reads and writes the arena itself, on side streams."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from .._native import ffi
from ..kernels import gather
from ..kernels import pack as packing
from ..space import ALIGN, PACKED, RAW, decode
from . import dma as submitted
from . import driver
from .arena import Arena
from .layout import Layout
from .mover import LANES, Flags, Ints, Loading, Slots, layer_groups


class Part(NamedTuple):
    """The pages of a copy that one kernel moves."""

    kernel: gather.Kernel
    pages: torch.Tensor  # [2, n]: each one's address and slot
    more: tuple[int, ...] = ()  # the kernel's further arguments


class GpuMover:
    def __init__(self, layout: Layout, arena: Arena, dma: bool, pack: bool) -> None:
        self._layout, self._arena = layout, arena
        self._device = device = torch.device(layout.device)
        table, packed_bytes = packing.plan(layout.table, layout.bf16)
        gains = packed_bytes + ALIGN <= layout.page_bytes
        self.packed_bytes = packed_bytes if pack and gains else 0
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
            self._staging = submitted.Staging.of(device) if dma else None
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
            if self._staging:
                return self._submit(self._staging, stream, places, slots, groups, ready)
            events = self._copy(self._direct(places, slots, ready), stream, groups, ready)

        def wait_layer(layer: int, device: torch.device = self._device) -> None:
            events[layer - layers.start].wait(torch.cuda.current_stream(device))

        return Loading(lambda: self._sleep_until(events[-1]), wait_layer)

    def _direct(
        self, places: Ints, slots: Slots, ready: Any, rest: Flags | None = None
    ) -> list[Part]:
        """For the pages, or the `rest` of them, that kernels read from the arena."""
        if rest is None and not self.packed_bytes:
            return [Part(self._gather[RAW], self._pages(places, slots, None, ready))]
        offsets, encodings = decode(places)
        chosen = [
            np.flatnonzero((encodings == encoding) & (True if rest is None else rest))
            for encoding in range(len(self._gather))
        ]
        return [
            Part(kernel, self._pages(offsets, slots, which, ready), (0,) * (encoding == PACKED))
            for encoding, (kernel, which) in enumerate(zip(self._gather, chosen, strict=True))
            if len(which)
        ]

    def _submit(
        self,
        staging: submitted.Staging,
        stream: Any,
        places: Ints,
        slots: Slots,
        groups: Sequence[range],
        ready: Any,
    ) -> Loading:
        layout, arena = self._layout, self._arena
        room, width = -(-layout.page_bytes // ALIGN) * ALIGN, max(map(layout.bytes_in, groups))
        raw = np.where(places % ALIGN == RAW, places, -1) if self.packed_bytes else places
        staged, starts, lengths = submitted.runs_of(raw, room, arena.part_bytes, width)
        staged &= raw >= 0
        claimed = bool(staged.any()) and staging.claim(stream)
        try:
            parts = self._direct(places, slots, ready, ~staged if claimed else None)
            direct = [
                submitted.native(kernel, pages.shape[1], pages.data_ptr(), *more)
                for kernel, pages, more in parts
            ]
            fields = {
                "device": self._device.index,
                "copies": ffi.cast("void *", staging.stream.cuda_stream),
                "kernels": ffi.cast("void *", stream.cuda_stream),
                "ready": ffi.cast("void *", ready.cuda_event),
                "direct": direct,
                "direct_count": len(direct),
            }
            if claimed:
                pages, kernel = (
                    self._pages(places, slots, staged.nonzero()[0], ready),
                    self._staged[1],
                )
                parts.append(Part(kernel, pages))
                fields["staged"] = submitted.native(
                    kernel, pages.shape[1], pages[1].data_ptr(), 0, 0
                )
                fields["staging"], fields["half"] = (
                    staging.memory.data_ptr(),
                    len(staging.memory) // 2,
                )
                fields["room"] = room
            runs = np.column_stack([arena.address + starts, lengths])[starts >= 0]
            loading = submitted.submission(layout, groups, runs, fields, (parts, ready))
        except BaseException:
            if claimed:
                staging.release()
            raise

        def finish() -> None:
            try:
                loading.finish()
            finally:
                staging.release()

        return loading._replace(finish=finish) if claimed else loading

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
            part, overflow = Part(self._scatter[encoding], self._upload(offsets, slots)), None
            if encoding == PACKED:
                overflow = torch.zeros(len(slots), dtype=torch.int32, device=self._device)
                part = part._replace(more=(overflow.data_ptr(),))
            event = self._copy([part], self._stores, [layers], after)[-1]

        def finish() -> Flags | None:
            self._sleep_until(event)
            return None if overflow is None else self.on_host(overflow, event) != 0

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
            return slots.to(self._device, torch.int64, copy=True).contiguous()
        with torch.cuda.device(self._device):
            return self._upload(np.zeros_like(slots), slots)[1]

    def shuttle(self, address: int, slots: Slots, layers: range, load: bool) -> None:
        layout, stream = self._layout, torch.cuda.current_stream(self._device)
        where = address - layout.starts[layers.start], layout.bytes_in(layers)
        rows = layout.rows[layers.start], layout.rows[layers.stop]
        slots.record_stream(stream)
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
