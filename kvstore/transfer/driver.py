"""The only calls to the GPU's runtime that torch does not make. CUDA and HIP differ here by a
prefix, and by the name of the call that launches a kernel."""

import ctypes
import weakref
from functools import cache
from typing import Any

import numpy as np
import torch

from .._native import ffi
from ..errors import Error
from .arena import Arena
from .mover import Ints

PORTABLE_AND_MAPPED = 1 | 2

# Symbols are looked up in a library's dependencies too, so this is the runtime that torch uses.
_runtime = ctypes.CDLL(torch._C.__file__)


def _function(name: str) -> Any:
    if torch.version.hip:
        return _runtime["hip" + name]
    if name == "ModuleLaunchKernel":
        return ctypes.CDLL("libcuda.so.1")["cuLaunchKernel"]
    return _runtime["cuda" + name]


@cache
def runtime() -> Any:
    """The `kv_runtime` of csrc/submit.h."""
    calls = {
        name: ffi.cast(field.type, ctypes.cast(_function(name), ctypes.c_void_p).value)
        for name, field in ffi.typeof("kv_runtime").fields
    }
    return ffi.new("kv_runtime *", calls)


def check(what: str, code: int, advice: str = "") -> None:
    if code:
        _function("GetLastError")()  # or torch's next call reports it
        describe = _function("GetErrorString")
        describe.restype = ctypes.c_char_p
        raise Error(f"{what} failed on the GPU: {describe(code).decode()} ({code}){advice}")


def _call(name: str, *args: Any) -> None:
    advice = "; the pool must be on tmpfs, such as /dev/shm"
    check(f"{name} of the pool's arena", _function(name)(*args), advice)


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
