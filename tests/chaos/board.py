"""Memory that the campaign's processes share, and that outlasts any of them."""

from ctypes import Structure, c_double, c_int64
from enum import IntEnum

from kvstore.connectors.engines import around


class Phase(IntEnum):
    OTHER, RECOVERING, ANSWERING, STORING, LOADING = range(5)


class Row(Structure):
    """One process's phase and counters. Its successor goes on with the same row."""

    _fields_ = [(name, c_int64) for name in ("phase", "turns", "verified", "wrong", "stored")]


class Switches(Structure):
    """What the campaign sets: whether engines store, and the share of replies lost and late."""

    _fields_ = [("read_only", c_int64), ("lost", c_double), ("late", c_double)]


def mark(row, owner, name, phase):
    """Show a phase in the row while a method runs, unless its caller's is there already."""

    @around(owner, name)
    def _(method, *args, **options):
        before = row.phase
        row.phase = before or phase
        try:
            return method(*args, **options)
        finally:
            row.phase = before
