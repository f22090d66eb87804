"""The arena, mapped once in a process however many caches use it."""

import os
import threading
import weakref
from typing import ClassVar

from .. import mapping
from ..directory import ARENA, Directory, Header
from ..errors import Unavailable

_mapped: "weakref.WeakValueDictionary[object, Arena]" = weakref.WeakValueDictionary()


class Arena:
    guard: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, directory: Directory, header: Header) -> None:
        with directory.sized(ARENA, header.capacity) as fd:
            self.memory = mapping.aligned(fd)[: header.capacity]
        if directory.header().id != header.id:
            raise Unavailable(f"the pool at {directory.path} was replaced; open a new client")
        mapping.populate(self.memory)
        self.address: int = self.memory.ctypes.data
        self.part_bytes = header.part_bytes
        self.registered = False

    @classmethod
    def of(cls, directory: Directory, header: Header) -> "Arena":
        key = os.getpid(), directory.file(ARENA).lstat().st_ino, header.id
        with cls.guard:
            arena = _mapped[key] = _mapped.get(key) or cls(directory, header)
        return arena


os.register_at_fork(after_in_child=lambda: setattr(Arena, "guard", threading.Lock()))
