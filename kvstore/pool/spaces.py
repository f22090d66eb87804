"""The table that gives each space the small number that page records carry."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from zlib import crc32

import numpy as np

from ..directory import SPACES, Directory
from ..errors import Error
from ..space import MAX_PAGE_BYTES, Space

MAX_SPACES = 4096
MAX_QUOTAS = 64
UNKNOWN = MAX_SPACES  # the number of every space that has never had a page

TALLY = np.dtype(  # kv_tally in csrc/index.h
    [
        ("family", "i4"),
        ("share", "i4"),
        ("tribe", "u4"),
        ("window", "i4"),
        ("pages", "i8"),
        ("bytes", "i8"),
        ("evicted", "i8", 9),
        ("idle_seconds", "f8"),
    ],
    align=True,
)


class Spaces:
    """A family is the spaces whose pages of one key are useless without each other: the shards
    and layer groups of one namespace that have the same page size and hit rule.

    A share is the namespaces that one quota's pattern matches first. Share 0 has no quota.
    """

    def __init__(self, directory: Directory, quotas: Mapping[str, int]) -> None:
        self._directory, self._patterns, self.quotas = directory, [*quotas], [0, *quotas.values()]
        self.table: list[Space] = []
        self.tallies = np.zeros(UNKNOWN + 1, TALLY)
        self._numbers: dict[Space, int] = {}
        self._families: dict[tuple[str, int, int], int] = {}
        self._last_family = 0
        self.hybrids: set[str] = set()  # the namespaces that have window or state pages
        spaces = directory.read(SPACES, list[Space])
        if len(spaces) > MAX_SPACES or len(set(spaces)) < len(spaces):
            raise directory.damaged(SPACES, "it has too many spaces, or one twice")
        for number, space in enumerate(spaces):
            self._put(number, space)

    def number(self, space: Space) -> int:
        return self._numbers.get(space, UNKNOWN)

    def add(self, space: Space) -> int:
        """`number`, after recording the space if it is new. A full table reuses an empty space."""
        if space not in self._numbers:
            number = len(self.table)
            if number == MAX_SPACES:
                number = int(self.tallies["bytes"][:number].argmin())
                if self.tallies["bytes"][number]:
                    raise Error(
                        f"the pool has pages in {MAX_SPACES} spaces; flush unused namespaces"
                    )
            self._directory.write(SPACES, [*self.table[:number], space, *self.table[number + 1 :]])
            self._put(number, space)
        return self._numbers[space]

    def widen(self, number: int, window: int) -> None:
        """A lookup needs this many of a window's pages, so its whole family does."""
        if (window := min(window, MAX_PAGE_BYTES)) > self.tallies["window"][number] > 0:
            self.tallies["window"][self.tallies["family"] == self.tallies["family"][number]] = (
                window
            )

    def share(self, namespace: str) -> int:
        matches = (i for i, each in enumerate(self._patterns, 1) if fnmatchcase(namespace, each))
        return next(matches, 0)

    def spare_quota(self, share: int) -> int:
        """Negative if the pool was filled under a larger quota."""
        tallies = self.tallies[: len(self.table)]
        return self.quotas[share] - int(tallies["bytes"][tallies["share"] == share].sum())

    def _put(self, number: int, space: Space) -> None:
        old = self.table[number : number + 1]
        self.table[number : number + 1], self._numbers[space] = [space], number
        for gone in old:
            del self._numbers[gone]
            self.hybrids = {each.namespace for each in self.table if each.window}
            if family(gone) not in map(family, self.table):
                del self._families[family(gone)]
        self._last_family += family(space) not in self._families
        ours = self._families.setdefault(family(space), self._last_family)
        tribe = crc32(space.namespace.encode())
        self.tallies[number] = ours, self.share(space.namespace), tribe, space.window, 0, 0, 0, 0
        if space.window:
            self.hybrids.add(space.namespace)


def family(space: Space) -> tuple[str, int, int]:
    return space.namespace, space.page_size, space.window
