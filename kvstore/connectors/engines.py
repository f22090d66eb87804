"""Living inside someone else's process."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from importlib.metadata import version
from typing import Any

from ..transfer.operations import Load, Store

log = logging.getLogger("kvstore")

TESTED = {"sglang": "1.0.1", "vllm": "0.36.0"}
_logged: set[tuple[str, type]] = set()


def engine_version(engine: str) -> str:
    found = version(engine)
    if found.partition("+")[0] != TESTED[engine]:
        log.warning("kvstore is tested with %s %s, and this is %s", engine, TESTED[engine], found)
    return found


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates a function that takes `owner.name` and its arguments, and puts it in its place.

    It is for what an engine's connector interface does not tell, such as a weight update.
    """

    def install(hook: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *a, **k: hook(original, *a, **k)))

    return install


@contextmanager
def survived(what: str) -> Iterator[None]:
    """Keep an exception from the engine, which would die of it. Each kind is logged once."""
    try:
        yield
    except Exception as error:
        if (what, type(error)) not in _logged:
            _logged.add((what, type(error)))
            log.exception("a kvstore %s failed", what)


def reason(stop: object) -> str:
    """For eviction, which tells few reasons apart: the token that ended a reply, if one did."""
    return f"token {stop}" if isinstance(stop, int) else "other"


def finish(copies: Sequence[Load | Store], what: str) -> bool:
    """Wait for every copy, even after one has failed. Returns whether none did."""
    whole = 0
    for copy in copies:
        with survived(what):
            copy.wait()
            whole += 1
    return whole == len(copies)
