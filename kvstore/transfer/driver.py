"""Registering the arena with the GPU runtime. CUDA and HIP differ here only by a prefix."""

import ctypes
import weakref
from typing import Any

import numpy as np
import torch

from ..errors import Error
from .arena import Arena
from .mover import Ints

PORTABLE_AND_MAPPED = 1 | 2

# Symbols are looked up in a library's dependencies too, so this is the runtime that torch uses.
_runtime = ctypes.CDLL(torch._C.__file__)


def _call(name: str, *args: Any) -> None:
    prefix = "hip" if torch.version.hip else "cuda"
    if code := _runtime[prefix + name](*args):
        _runtime[prefix + "GetLastError"]()  # or torch's next call reports it
        describe = _runtime[prefix + "GetErrorString"]
        describe.restype = ctypes.c_char_p
        raise Error(
            f"{prefix}{name} failed on the pool's arena: {describe(code).decode()}; "
            "the pool must be on tmpfs, such as /dev/shm"
        )


def _unregister(parts: list[Any]) -> None:
    while parts:
        _call("HostUnregister", ctypes.c_void_p(parts.pop().ctypes.data))


def register(arena: Arena) -> Ints:
    """Let the current GPU reach the arena. Returns what to add to an offset in each part."""
    starts = range(0, len(arena.memory), arena.part_bytes)
    with Arena.guard:
        if not arena.registered:
            done: list[Any] = []  # these views keep the mapping until it is unregistered
            weakref.finalize(arena, _unregister, done).atexit = False
            try:
                for start in starts:
                    part = arena.memory[start : start + arena.part_bytes]
                    size = ctypes.c_size_t(len(part))
                    _call(
                        "HostRegister", ctypes.c_void_p(part.ctypes.data), size, PORTABLE_AND_MAPPED
                    )
                    done.append(part)
            except Error:
                _unregister(done)
                raise
            arena.registered = True
    shifts, pointer = [], ctypes.c_uint64()
    for start in starts:
        _call(
            "HostGetDevicePointer", ctypes.byref(pointer), ctypes.c_void_p(arena.address + start), 0
        )
        shifts.append(pointer.value - start)
    return np.array(shifts, np.int64)
