"""A client's hold on pages that it reads or writes."""

import weakref
from collections.abc import Callable
from typing import NoReturn

from .errors import BadInput
from .locks import Locks


class Lease:
    """Ends once it is released, or garbage, and no copy uses it. `ended` is then called, maybe by
    the garbage collector."""

    def __init__(self, locks: Locks, owner: int, number: int, ended: Callable[[], object]) -> None:
        self.owner, self.number, self._locks = owner, number, locks
        self._released = False
        self._users: set[object] = {None}
        self.end = weakref.finalize(self, ended)
        self.end.atexit = False

    def use(self) -> Callable[[], None]:
        """Keep the lease until the returned function is called."""
        self._users.add(user := object())  # first, so that a racing release sees it
        if self._released or self._locks.inherited:
            self._leave(user)
            raise BadInput("this lease was released, or taken before a fork; match its keys again")
        return lambda: self._leave(user)

    def release(self) -> None:
        self._released = True
        self._leave(None)

    def _leave(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            self.end()

    def __reduce__(self) -> NoReturn:
        raise BadInput("a hit cannot be copied or pickled; send hit.ticket() to another process")
