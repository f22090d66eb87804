"""The table that gives each space the small number that page records carry."""

from collections.abc import Callable, Collection

from ..directory import SPACES, Directory
from ..errors import Error
from ..space import Space

MAX_SPACES = 4096
UNKNOWN = (-1, -1)  # the ids of a space that has no pages


class Spaces:
    """A family is the spaces whose pages of one key are useless without each other: the shards
    and layer groups of one namespace that have the same page size and hit rule."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.table: list[Space] = []
        self.families: list[int] = []
        self._ids: dict[Space, tuple[int, int]] = {}
        for number, space in enumerate(directory.read(SPACES, list[Space])):
            self._put(number, space)

    def ids(self, space: Space) -> tuple[int, int]:
        """The space's number and its family's."""
        return self._ids.get(space, UNKNOWN)

    def add(self, space: Space, in_use: Callable[[], Collection[int]]) -> tuple[int, int]:
        """`ids`, after recording the space if it is new. A full table reuses an empty space."""
        if space not in self._ids:
            number = len(self.table)
            if number == MAX_SPACES:
                number = min(set(range(number)).difference(in_use()), default=number)
            if number == MAX_SPACES:
                raise Error(f"the pool has pages in {MAX_SPACES} spaces; flush unused namespaces")
            self._directory.write(SPACES, [*self.table[:number], space, *self.table[number + 1 :]])
            self._put(number, space)
        return self._ids[space]

    def _put(self, number: int, space: Space) -> None:
        kin = (
            family
            for other, family in zip(self.table, self.families, strict=True)
            if other.namespace == space.namespace
            and (other.page_size, other.window) == (space.page_size, space.window)
        )
        family = next(kin, max(self.families, default=0) + 1)
        if number < len(self.table):
            del self._ids[self.table[number]]
        self.table[number : number + 1], self.families[number : number + 1] = [space], [family]
        self._ids[space] = number, family
