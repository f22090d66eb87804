"""Loads that one C call submits, off the caller's thread. Runs of neighbouring pages go by the
copy engine, which does not compete with the model, and through staging memory."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from .._native import ffi, lib
from ..kernels.gather import Kernel
from ..space import ALIGN, RAW, room_of
from . import driver
from .arena import Arena
from .layout import Layout
from .mover import Flags, Ints, Loading

STAGING_BYTES = 256 * 2**20
COPY_BYTES = 2 * 2**20  # less than this is not worth a call to the copy engine


class Part(NamedTuple):
    """The pages of a copy that one kernel moves."""

    kernel: Kernel
    pages: torch.Tensor  # [2, n]: each one's address and slot
    more: tuple[int, ...] = ()  # the kernel's further arguments


class Staging:
    """One for each GPU. It serves one lane's loads at a time, and others go by the kernel."""

    _taken: ClassVar["weakref.WeakValueDictionary[Any, Staging]"] = weakref.WeakValueDictionary()
    _guard: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, device: torch.device) -> None:
        self.memory = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)
        self.stream = torch.cuda.Stream(priority=-1)
        self._users: list[object] = []

    @classmethod
    def of(cls, device: torch.device) -> "Staging":
        with cls._guard:
            staging = cls._taken[device] = cls._taken.get(device) or cls(device)
        return staging

    def claim(self, lane: object) -> bool:
        with self._guard:
            if free := not self._users or self._users[0] is lane:
                self._users.append(lane)
            return free

    def release(self) -> None:
        with self._guard:
            self._users.pop()


class Dma:
    def __init__(self, layout: Layout, arena: Arena) -> None:
        self._layout, self._arena, self._device = layout, arena, torch.device(layout.device)
        self._staging, self._runtime = Staging.of(self._device), driver.runtime()
        self._room = room_of(layout.page_bytes)
        self._half = len(self._staging.memory) // 2

    def load(
        self,
        places: Ints,
        groups: Sequence[range],
        stream: Any,
        ready: Any,
        parts_for: Callable[[Flags | None], list[Part]],
    ) -> Loading:
        """parts_for: the load's parts, given the pages to stage, whose part comes last."""
        rows, starts, staging = self._layout.rows, self._layout.starts, self._staging
        chosen, runs = self._runs(places, max(map(self._layout.bytes_in, groups)))
        spans = [[rows[g.start], rows[g.stop], starts[g.start], starts[g.stop]] for g in groups]
        load = ffi.new("kv_load *", {"runtime": self._runtime, "device": self._device.index})
        load.copies, load.kernels = _handle(staging.stream), _handle(stream)
        load.ready, load.group_count = ffi.cast("void *", ready.cuda_event), len(groups)
        load.room, load.staging, load.half = self._room, staging.memory.data_ptr(), self._half
        load.groups, load.runs, load.events = arrays = (
            ffi.new("kv_group[]", spans),
            ffi.from_buffer("kv_run[]", runs),
            ffi.new("void *[]", len(groups) + lib.KV_SPARE_EVENTS),
        )
        with ExitStack() as held:
            if len(runs) and staging.claim(stream):
                held.callback(staging.release)
                *direct, (kernel, pages, _) = parts = parts_for(chosen)
                load.staged = _native(kernel, pages, pages[1].data_ptr(), 0, 0)
            else:
                direct = parts = parts_for(None)
            load.direct = [_native(k, pages, pages.data_ptr(), *more) for k, pages, more in direct]
            load.direct_count = len(direct)
            # Even a cache that is dropped keeps its arena and tables until the load has ended.
            held.callback([arrays, parts, parts_for, ready].clear)
            return _loading(load, groups, held.pop_all())

    def _runs(self, places: Ints, width: int) -> tuple[Flags, Ints]:
        """Which pages lie in runs worth copying `width` bytes a page of, and each run's address
        and length. No run spans two parts of the arena, as no copy may."""
        first = np.ones(len(places) + 1, bool)
        first[1:-1] = (np.diff(places) != self._room) | (places[1:] % self._arena.part_bytes == 0)
        edges = np.flatnonzero(first)
        starts, lengths = places[edges[:-1]], np.diff(edges)
        long = (lengths * width >= COPY_BYTES) & (starts % ALIGN == RAW) & (width <= self._half)
        runs = np.column_stack([self._arena.address + starts[long], lengths[long]])
        return np.repeat(long, lengths), runs


def _handle(stream: Any) -> Any:
    return ffi.cast("void *", stream.cuda_stream)


def _native(kernel: Kernel, pages: torch.Tensor, *arguments: int) -> dict[str, Any]:
    function, threads, shared = kernel.handle()
    return {
        "function": ffi.cast("void *", function),
        "programs": kernel.programs,
        "threads": threads,
        "shared": shared,
        "count": 1 + len(arguments),
        "arguments": [kernel.table.data_ptr(), *arguments],
        "n": pages.shape[1],
    }


def _loading(load: Any, groups: Sequence[range], held: ExitStack) -> Loading:
    group_of = {layer: i for i, group in enumerate(groups) for layer in group}
    guard = threading.Lock()  # of its events

    def finish() -> None:
        with held:
            lib.kv_submit(load)
            with guard:
                lib.kv_discard(load)
        driver.check("a load", load.error)

    def wait_layer(layer: int) -> None:
        # A stream does not wait for an event that is yet to be recorded.
        lib.kv_wait(ffi.addressof(load, "progress"), group_of[layer] + 1)
        with guard, torch.cuda.device(load.device):  # the default stream's handle names no GPU
            driver.check("a load", load.error)
            if load.events:  # else it has ended
                stream, event = _handle(torch.cuda.current_stream()), load.events[group_of[layer]]
                driver.check("a wait", load.runtime.StreamWaitEvent(stream, event, 0))

    return Loading(finish, wait_layer)
