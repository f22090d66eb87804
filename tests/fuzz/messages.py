"""No series of messages, deaths and restarts may crash the daemon, or break or leak its pool.

Messages are made from the protocol's own types, so a new field is fuzzed as soon as it exists.
"""

import random

import atheris
from msgspec import inspect, to_builtins

from kvstore import Space
from kvstore import protocol as p
from kvstore.keys import Keys
from kvstore.pool.pool import Pool
from kvstore.server.service import Service

from .pools import SPACES, Sample, check_nothing_leaks, keys

SEEDS = [random.Random(seed).randbytes(400) for seed in range(20)]
REQUEST = inspect.type_info(p.Request[p.Body | None])
EDGES = [-(2**63), -1, 2**30, 2**31, 2**32, 2**62, 2**64 - 1, 1e10, float("nan"), "\0", [], None]


class Lives:
    """In place of the lock file."""

    def __init__(self):
        self.clients = {1, 2}
        self.held = self.clients.__contains__

    def seize(self, byte):
        return True

    def unlock(self, byte):
        pass


class Messages:
    def __init__(self, data, pool):
        self.source, self._pool, self._number = atheris.FuzzedDataProvider(data), pool, 3

    def below(self, count):
        return self.source.ConsumeIntInRange(0, count - 1)

    def next(self):
        self._number += 1
        pick, recent = self.source.PickValueInList, range(self._number - 4, self._number)
        self._usual = {
            "version": p.VERSION,
            "pool": self._pool,
            "client": pick([1, 1, 1, 2]),
            "number": self._number,
            "held": [number for number in recent if self.below(4)],
            "reservation": pick([*recent]),
            "start": pick([0, 0, 1]),
        }
        message = bytearray(p.encode(self._make(REQUEST)))
        if not self.below(8):
            at = self.below(len(message))
            message[at : at + self.below(4)] = self.source.ConsumeBytes(self.below(8))
        return bytes(message)

    def _make(self, kind, name=None):
        """Mostly a value that a client might send."""
        pick = self.source.PickValueInList
        if self.below(128) == 127:
            return pick(EDGES)
        if name in self._usual:
            return self._usual[name]
        match kind:
            case inspect.StructType() if kind.cls is Keys:
                first, step = pick([0, 0, self.below(16)]), pick([1, 1, 1, 2, -1, 0])
                made = keys((first + step * i) % 64 for i in range(self.below(48)))
                self._usual["stop"] = len(made)
                return {"data": made.data, "lengths": made.lengths}
            case inspect.StructType() if kind.cls is Space and self.below(8):
                return to_builtins(pick(SPACES))
            case inspect.StructType():
                fields = [field for field in kind.fields if field.required or not self.below(3)]
                made = {field.name: self._make(field.type, field.name) for field in fields}
                return made | ({"type": kind.tag} if kind.tag else {})
            case inspect.UnionType():
                common = [t for t in kind.types if getattr(t, "cls", None) in (p.Match, p.Reserve)]
                return self._make(pick([*kind.types, *common * 3]))
            case inspect.ListType():
                return [self._make(kind.item_type) for _ in range(pick([1, 1, 2, 3, 0]))]
            case inspect.IntType() | inspect.FloatType():
                return pick([0, 1, 1, 2, 3, 64, 500, 4096, 2**30])
            case inspect.StrType():
                return pick(["m", "other", "stop", self.source.ConsumeUnicodeNoSurrogates(2)])
            case inspect.BytesType():
                return (64 * self.below(64)).to_bytes(8, "little")
            case inspect.BoolType():
                return bool(self.below(2))
        assert isinstance(kind, inspect.NoneType), f"teach this fuzzer to make a {kind}"


def target(folder):
    sample = Sample(folder)

    def test(data):
        sample.reset()
        messages, lives = Messages(data, sample.directory.header().id), Lives()
        pool, now = None, 0
        while not pool or messages.source.remaining_bytes():
            if not pool or not messages.below(32):
                pool = Pool(sample.directory, quotas={"o*": 1024} if messages.below(2) else {})
                service = Service(pool, lives, client_clock=not messages.below(4))
            if not messages.below(16):
                lives.clients ^= {2}
                service.reap(now)
            now += messages.source.PickValueInList([0, 0.001, 3, 100])
            if reply := service.handle(messages.next(), now):
                p.decode_reply(reply)
        check_nothing_leaks(pool)

    return test
