"""What the daemon and a tier's process tell each other, over a pipe."""

import msgspec
from msgspec import Struct

from ..keys import Keys
from ..space import Space


class Put(Struct, tag=True):
    """Pages that are in the pool, or were a moment ago."""

    space: Space
    keys: Keys
    keep: bool  # else it only counts as a use of those that the tier has


class Fetch(Struct, tag=True):
    job: int
    spaces: list[Space]
    keys: Keys
    windows: list[int] | None


class Flush(Struct, tag=True):
    numbers: dict[str, int]  # of the last flush of each namespace, and under "" of all
    applied: int  # the tier has had the flushes up to this one


class Stop(Struct, tag=True):
    """Finish the puts, and end."""


class Progress(Struct, tag=True):
    """The tier can lengthen a fetch's hit from `start` keys to `stop` or, once done, has."""

    job: int
    start: int
    stop: int
    done: bool


class Report(Struct, tag=True):
    flushed: int  # the last flush that it has applied
    counts: dict[str, int]


Order = Put | Fetch | Flush | Stop
encode = msgspec.msgpack.encode
decode_order = msgspec.msgpack.Decoder(Order).decode
decode_news = msgspec.msgpack.Decoder(Progress | Report).decode
