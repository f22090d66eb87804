"""Copies for buffers in host memory: one C call for each thread, without the GIL."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from threading import Thread
from typing import Any

import numpy as np

from .._native import ffi, lib
from .arena import Arena
from .layout import Layout
from .mover import Ints, Loading

QUICK_BYTES = 5 * 2**20
THREAD_BYTES = 16 * 2**20  # less than this is not worth a thread
THREADS = 4  # one cannot fill the memory bus, and more would crowd the engine


class CpuMover:
    packed_bytes = 0

    def __init__(self, layout: Layout, arena: Arena) -> None:
        self._layout, self._arena = layout, arena
        self._threads = min(THREADS, len(os.sched_getaffinity(0)))

    def load(self, offsets: Ints, slots: Ints, layers: range, lane: int) -> Loading:
        rows, addresses = self._layout.rows, offsets + self._arena.address
        progress = [ffi.new("int32_t *", rows[layers.start]) for _ in self._parts(slots)]

        def wait_layer(layer: int) -> None:
            for each in progress:
                lib.kv_wait(each, rows[layer + 1])

        quick = len(slots) * self._layout.page_bytes <= QUICK_BYTES
        return Loading(lambda: self._copy(addresses, slots, layers, progress), wait_layer, quick)

    def mark(self) -> None:
        """The caller's work on the CPU has already happened."""

    def follow(self, mark: None) -> None:
        """There is nothing to wait for."""

    def reached(self, mark: None, wait: bool) -> bool:
        return True

    def on_host(self, slots: Ints, after: None) -> Ints:
        return slots

    def store(
        self, offsets: Ints, slots: Ints, layers: range, after: None, encoding: int
    ) -> Callable[[], None]:
        progress = [ffi.NULL for _ in self._parts(slots)]
        self._copy(offsets + self._arena.address, slots, layers, progress)
        return lambda: None

    def prepare_shuttles(self) -> None:
        """They need nothing."""

    def on_device(self, slots: Ints) -> Ints:
        return slots

    def shuttle(self, address: int, slots: Ints, layers: range, load: bool) -> None:
        first, width = address - self._layout.starts[layers.start], self._layout.bytes_in(layers)
        progress = ffi.new("int32_t *") if load else ffi.NULL
        self._copy(first + np.arange(len(slots)) * width, slots, layers, [progress])

    def _parts(self, slots: Ints) -> range:
        worth = len(slots) * self._layout.page_bytes // THREAD_BYTES
        return range(max(min(worth, self._threads, len(slots)), 1))

    def _copy(self, addresses: Ints, slots: Ints, layers: range, progress: list[Any]) -> None:
        """Each thread takes some of the pages, and keeps its own `progress`."""
        table, rows = self._layout.table, self._layout.rows
        pieces, pages, at = (ffi.from_buffer("int64_t[]", a) for a in (table, addresses, slots))
        fixed = pieces, table.shape[1], rows[layers.start], rows[layers.stop]
        ends = (len(slots) * i // len(progress) for i in range(len(progress) + 1))
        own, *others = (
            (*fixed, pages + start, at + start, stop - start, each)
            for (start, stop), each in zip(pairwise(ends), progress, strict=True)
        )
        if not others:
            lib.kv_copy(*own)
            return
        # On busy cores Linux leaves new threads where they start, so each gets cores of its own.
        cores, threads = sorted(os.sched_getaffinity(0)), []
        for i, args in enumerate(others, 1):
            try:
                share = cores[i :: len(progress)]
                (thread := Thread(target=_copy_on, args=(share, args))).start()
                threads.append(thread)
            except RuntimeError:  # Python is exiting, or the process may have no more threads
                lib.kv_copy(*args)
        _copy_on(cores[:: len(progress)], own)
        for thread in threads:
            thread.join()


def _copy_on(cores: list[int], args: tuple[Any, ...]) -> None:
    before = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, cores)
    lib.kv_copy(*args)
    with suppress(OSError):
        os.sched_setaffinity(0, before)
