"""The messages between clients and the daemon: msgpack maps, one to a ZeroMQ frame.

The protocol grows by fields with defaults, and both sides ignore fields that they do not know.
VERSION changes only if that cannot work. Arrays travel as little-endian bytes.
"""

from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from .errors import BadInput
from .keys import Keys
from .space import Space

VERSION = 1
MAX_MESSAGE = 64 * 2**20
MAX_GROUPS = 256  # spaces in one lookup

Count = Annotated[int, Meta(ge=0, le=2**62)]
T = TypeVar("T")


class Request(Struct, Generic[T]):
    version: int
    pool: str  # the pool's id
    client: Count  # the byte of the lock file that the client holds
    number: Count  # rises with every message, and names the lease that this one may take
    held: list[int]  # the leases that the client still holds: the daemon ends the rest
    body: T  # None asks for no reply


class Versioned(Struct):
    """The part of a request that every version keeps, so that any daemon can refuse it."""

    version: int
    number: Count


class Reply(Struct, Generic[T]):
    number: int
    body: T
    error: str | None = None
    leased: bool = False  # the request took a lease, which has its number


class Ping(Struct, tag="ping"):
    pass


class Match(Struct, tag="match"):
    spaces: Annotated[list[Space], Meta(min_length=1, max_length=MAX_GROUPS)]
    keys: Keys
    lease: bool
    request_id: Annotated[str, Meta(max_length=256)] | None = None
    windows: list[Count] | None = None  # for each space, in place of its own

    def __post_init__(self) -> None:
        if self.windows is not None and len(self.windows) != len(self.spaces):
            raise BadInput(f"{len(self.windows)} windows for {len(self.spaces)} spaces")


class Matched(Struct):
    restorable: bytes  # a flag for each length from 0 to the longest
    offsets: list[memoryview]  # int64, for each space; none without a lease


class Write(Struct):
    """The caller writes keys `start` to `stop`. The others tell the daemon the chain."""

    space: Space
    keys: Keys
    start: Count
    stop: Count

    def __post_init__(self) -> None:
        if not self.start <= self.stop <= len(self.keys):
            raise BadInput(f"cannot write keys {self.start} to {self.stop} of {len(self.keys)}")


class Reserve(Write, tag="reserve"):
    """Answered with `Reserved`, or with "again" while room is still being made."""


class Reserved(Struct):
    positions: memoryview  # int64: the keys to write
    offsets: memoryview  # int64: where to write them
    missing: int  # keys that the pool lacks and has no room for
    first_gone: bool  # the pool lacks the first key


class Commit(Write, tag="commit"):
    reservation: int


class Flush(Struct, tag="flush"):
    namespace: str | None = None


class GetStatus(Struct, tag="status"):
    pass


class SpaceStatus(Struct):
    namespace: str
    layout: str
    page_bytes: int
    pages: int


class Status(Struct):
    """The counters, from `lookups` on, start at 0 with each daemon."""

    capacity_bytes: int
    used_bytes: int
    pages: int
    max_pages: int
    leased_pages: int
    clients: int
    spaces: list[SpaceStatus]
    lookups: int
    hit_pages: int
    evicted_pages: int
    evicted_bytes: int
    moved_bytes: int


Body = Ping | Match | Reserve | Commit | Flush | GetStatus
encode = msgspec.msgpack.encode
decode = msgspec.msgpack.decode
decode_request = msgspec.msgpack.Decoder(Request[Body | None]).decode
decode_reply = msgspec.msgpack.Decoder(Reply[msgspec.Raw]).decode
