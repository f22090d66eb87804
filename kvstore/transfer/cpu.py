"""Copies for buffers in host memory: one C call each, without the GIL."""

from typing import Any

from .._native import ffi, lib
from .arena import Arena
from .layout import Layout
from .mover import Ints, Loading

QUICK_BYTES = 512 * 2**10


class CpuMover:
    def __init__(self, layout: Layout, arena: Arena) -> None:
        self._layout, self._arena = layout, arena

    def load(self, offsets: Ints, slots: Ints, layers: range) -> Loading:
        rows = self._layout.rows
        progress = ffi.new("int32_t *", rows[layers.start])
        return Loading(
            finish=lambda: self._copy(offsets, slots, layers, progress),
            wait_layer=lambda layer: lib.kv_wait(progress, rows[layer + 1]),
            quick=len(slots) * self._layout.page_bytes <= QUICK_BYTES,
        )

    def mark(self) -> None:
        """The caller's work on the CPU has already happened."""

    def store(self, offsets: Ints, slots: Ints, which: Ints, layers: range, after: None) -> None:
        self._copy(offsets, slots[which], layers, ffi.NULL)

    def _copy(self, offsets: Ints, slots: Ints, layers: range, progress: Any) -> None:
        table, rows = self._layout.table, self._layout.rows
        pieces, pages, at = (
            ffi.from_buffer("int64_t[]", a) for a in (table, offsets + self._arena.address, slots)
        )
        first, last = rows[layers.start], rows[layers.stop]
        lib.kv_copy(pieces, table.shape[1], first, last, pages, at, len(slots), progress)
