"""Loads that one C call submits, off the caller's thread. Runs of neighbouring pages go by the
copy engine, which does not compete with the model, and through staging memory."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from .._native import ffi, lib
from ..kernels.gather import Kernel
from . import driver
from .layout import Layout
from .mover import Ints, Loading

STAGING_BYTES = 256 * 2**20
COPY_BYTES = 2 * 2**20  # less than this is not worth a call to the copy engine


class Staging:
    """One for each GPU. It serves one queue's loads at a time, and others go by the kernel."""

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

    def claim(self, queue: object) -> bool:
        with self._guard:
            if free := not self._users or self._users[0] is queue:
                self._users.append(queue)
            return free

    def release(self) -> None:
        with self._guard:
            self._users.pop()


def runs_of(
    offsets: Ints, room: int, part_bytes: int, width: int
) -> tuple[NDArray[np.bool_], Ints, Ints]:
    """Which pages lie in runs worth copying `width` bytes a page of, and each run's offset and
    length. No run spans two parts, as no copy may."""
    first = np.ones(len(offsets) + 1, bool)
    first[1:-1] = (np.diff(offsets) != room) | (offsets[1:] % part_bytes == 0)
    edges = np.flatnonzero(first)
    lengths = np.diff(edges)
    long = (lengths * width >= COPY_BYTES) & (width <= STAGING_BYTES // 2)
    return np.repeat(long, lengths), offsets[edges[:-1][long]], lengths[long]


def native(kernel: Kernel, n: int, *arguments: int) -> dict[str, Any]:
    function, threads, shared = kernel.handle()
    return {
        "function": ffi.cast("void *", function),
        "programs": kernel.programs,
        "threads": threads,
        "shared": shared,
        "count": 1 + len(arguments),
        "arguments": [kernel.table.data_ptr(), *arguments],
        "n": n,
    }


def submission(
    layout: Layout, groups: Sequence[range], runs: Ints, fields: dict[str, Any], kept: object
) -> Loading:
    """runs: [address, pages] each. fields: the rest of a `kv_load`. kept: their referents."""
    rows, starts, device = layout.rows, layout.starts, fields["device"]
    spans = [[rows[g.start], rows[g.stop], starts[g.start], starts[g.stop]] for g in groups]
    table, count = ffi.new("kv_group[]", spans), len(groups) + lib.KV_SPARE_EVENTS
    runtime, events = driver.runtime(), ffi.new("void *[]", count)
    own = {"groups": table, "group_count": len(groups), "runs": ffi.from_buffer("kv_run[]", runs)}
    load = ffi.new("kv_load *", {"runtime": runtime, "events": events, **own, **fields})
    load = ffi.gc(load, lambda _: lib.kv_discard(runtime, events, count))
    group_of = {layer: i for i, group in enumerate(groups) for layer in group}

    def finish(kept: object = (kept, own)) -> None:
        lib.kv_submit(load)
        driver.check("a load", load.error)

    def wait_layer(layer: int) -> None:
        # A stream does not wait for an event that is yet to be recorded.
        lib.kv_wait(ffi.addressof(load, "progress"), group_of[layer] + 1)
        driver.check("a load", load.error)
        stream = ffi.cast("void *", torch.cuda.current_stream(device).cuda_stream)
        driver.check("a wait", runtime.StreamWaitEvent(stream, events[group_of[layer]], 0))

    return Loading(finish, wait_layer)
