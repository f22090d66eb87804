"""The arena, mapped once in a process however many caches use it."""

import os
import threading
import weakref
from typing import ClassVar

import numpy as np

from ..directory import ARENA, Directory, Header

_mapped: "weakref.WeakValueDictionary[object, Arena]" = weakref.WeakValueDictionary()


class Arena:
    guard: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, directory: Directory, header: Header) -> None:
        # Populated now, so that no request takes page faults and registration is quicker.
        self.memory = np.frombuffer(directory.map(ARENA, header.capacity, populate=True), np.uint8)
        self.address: int = self.memory.ctypes.data
        self.part_bytes = header.part_bytes
        self.registered = False

    @classmethod
    def of(cls, directory: Directory, header: Header) -> "Arena":
        key = os.getpid(), directory.file(ARENA).stat().st_ino, header.id
        with cls.guard:
            arena = _mapped[key] = _mapped.get(key) or cls(directory, header)
        return arena


os.register_at_fork(after_in_child=lambda: setattr(Arena, "guard", threading.Lock()))
