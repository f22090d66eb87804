"""The messages between clients and the daemon: msgpack maps, on a `Line`.

The protocol grows by fields with defaults, and both sides ignore fields that they do not know.
VERSION changes only if that cannot work. Arrays travel as little-endian bytes.
"""

from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from .errors import BadInput
from .keys import Keys
from .space import MAX_NAME, PACKED, RAW, Space, spans

VERSION = 1
MAX_MESSAGE = 64 * 2**20
MAX_GROUPS = 256  # spaces in one lookup
MAX_LOOKUP_PAGES = 2**23  # in all of them together

MAX_CLIENTS = 1024
MAX_LEASES = 65536  # of one client
MAX_NOTES = 1024  # in one message
SEARCHING = -1

COUNTERS = {  # for each namespace
    "lookups": "Lookups. Those with one request id count once.",
    "hints": "Those whose end an engine reported, for eviction.",
    "hit_pages": "Pages that lookups found in DRAM.",
    "hit_tokens": "Their tokens.",
    "miss_pages": "Pages that lookups did not find in DRAM.",
    "miss_tokens": "Their tokens.",
    "disk_pages": "Missed pages that the disk tier brought in time for a lookup.",
    "disk_tokens": "Their tokens.",
    "remote_pages": "Missed pages that the cluster tier brought in time for a lookup.",
    "remote_tokens": "Their tokens.",
    "loaded_bytes": "Bytes that clients copied out of the pool.",
    "stored_bytes": "Bytes that clients copied into it.",
    "deduplicated_bytes": "Bytes that stores skipped, as the pool or another rank had them.",
}

Text = Annotated[str, Meta(max_length=256)]
Ranges = dict[str, tuple[int, int]]  # for each tier, the keys that it has brought up
Count = Annotated[int, Meta(ge=0, le=2**62)]
Time = Annotated[float, Meta(ge=0, le=1e10)]  # on the client's clock, which only replays use
T = TypeVar("T")


class Loaded(Struct, tag="loaded"):
    namespace: Annotated[str, Meta(max_length=MAX_NAME)]
    bytes: Count


class Finished(Struct, tag="finished"):
    """A hint for eviction, about the request that lookups named."""

    request_id: Text
    reason: Text
    output_tokens: Count
    now: Time | None = None


Note = Loaded | Finished


class Request(Struct, Generic[T], omit_defaults=True):
    version: int
    pool: str  # the pool's id
    client: Count  # the byte of the lock file that the client holds
    number: Count  # rises with every message, and names the lease that this one may take
    held: Annotated[list[int], Meta(max_length=MAX_LEASES)]  # the daemon ends its other leases
    body: T  # None asks for no reply
    notes: Annotated[list[Note], Meta(max_length=MAX_NOTES)] = []  # which ride on any message
    now: Time | None = None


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
    request_id: Text | None = None
    windows: list[Count] | None = None  # for each space, in place of its own

    def __post_init__(self) -> None:
        if self.windows is not None and len(self.windows) != len(self.spaces):
            raise BadInput(f"{len(self.windows)} windows for {len(self.spaces)} spaces")
        if len(self.keys) * len(self.spaces) > MAX_LOOKUP_PAGES:
            pages = sum(len(self.keys) // span for span in spans(self.spaces))
            if pages > MAX_LOOKUP_PAGES:
                raise BadInput(f"{pages:,} pages in one lookup; the limit is {MAX_LOOKUP_PAGES:,}")


class Matched(Struct, omit_defaults=True):
    restorable: bytes  # a flag for each length from 0 to the longest
    offsets: list[memoryview]  # int64, for each space; none without a lease. See `space.decode`.
    coming: int = 0  # keys that a lower tier is adding to the hit, or SEARCHING
    tiers: Ranges = {}


class Probe(Struct, tag="probe"):
    """Which keys have pages. It is no use of them. Answered with int64: see `Pool.probe`."""

    space: Space
    keys: Keys
    lease: bool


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

    parent: bool = False  # the first key is not the caller's to store
    encoding: Annotated[int, Meta(ge=RAW, le=PACKED)] = RAW
    flushed: int | None = None  # from a tier: the last flush that it knows of

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoding and not 0 < self.space.packed_bytes < self.space.page_bytes:
            raise BadInput("this space has no packed pages")


class Reserved(Struct):
    positions: memoryview  # int64: the keys to write
    offsets: memoryview  # int64: where to write them
    missing: int  # keys that the pool lacks and has no room for
    first_gone: bool  # the pool lacks the first key
    flushed: int = 0  # how many flushes the pool has had


class Commit(Write, tag="commit"):
    reservation: int
    failed: bytes = b""  # int64: the offsets of pages that are not to be published

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.failed) % 8 or len(self.failed) > 8 * len(self.keys):
            raise BadInput(f"{len(self.failed)} bytes are no offsets for {len(self.keys)} keys")


class Flush(Struct, tag="flush"):
    namespace: Annotated[str, Meta(max_length=MAX_NAME)] | None = None


class GetStatus(Struct, tag="status"):
    pass


class SpaceStatus(Struct):
    namespace: str
    layout: str
    page_bytes: int
    pages: int
    used_bytes: int


class NamespaceStatus(Struct):
    namespace: str
    pages: int
    used_bytes: int
    quota_bytes: int | None
    counts: dict[str, int]  # COUNTERS
    evicted_by_age: list[int]  # idle for under 1 s, 4 s, 16 s... 16,384 s, and longer
    evicted_age_s: float  # in all


class TierStatus(Struct):
    name: str
    up: bool
    flushed: bool  # it has applied every flush
    counts: dict[str, int]


class Status(Struct):
    """The counters, from `lookups` on, start at 0 with each daemon."""

    capacity_bytes: int
    used_bytes: int
    pages: int
    max_pages: int
    leased_pages: int
    leases: int
    clients: int
    spaces: list[SpaceStatus]
    lookups: int
    hit_pages: int
    evicted_pages: int
    evicted_bytes: int
    moved_bytes: int
    namespaces: list[NamespaceStatus]
    tiers: list[TierStatus]


Body = Ping | Match | Probe | Reserve | Commit | Flush | GetStatus
encode = msgspec.msgpack.encode
decode = msgspec.msgpack.decode
decode_request = msgspec.msgpack.Decoder(Request[Body | None]).decode
decode_reply = msgspec.msgpack.Decoder(Reply[msgspec.Raw]).decode
