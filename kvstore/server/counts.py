"""What has happened in each namespace since this daemon started, and the pool's status."""

from collections import OrderedDict
from dataclasses import dataclass, field
from math import gcd

import numpy as np

from .. import protocol as p
from ..pool.pool import Pool
from ..pool.spaces import MAX_SPACES

RECENT_REQUESTS = 16384


@dataclass(slots=True)
class Lookups:
    """The ranks of one request, and its repeats, count as one lookup with its longest hit."""

    visit: int = 0
    namespace: str = ""  # once it has been counted
    counted: dict[str, int] = field(default_factory=dict)


class Counts:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._requests: OrderedDict[str, Lookups] = OrderedDict()
        self._namespaces: OrderedDict[str, dict[str, int]] = OrderedDict()
        self._lookups = self._hit_pages = 0

    def request(self, request_id: str | None) -> Lookups:
        if not request_id:
            return Lookups()
        if request_id not in self._requests:
            self._requests[request_id] = Lookups()
            if len(self._requests) > RECENT_REQUESTS:
                self._requests.popitem(last=False)
        return self._requests[request_id]

    def finished(self, request_id: str) -> int:
        """The request's visit, for the first rank that reports its end, and otherwise 0."""
        if not ((request := self._requests.pop(request_id, None)) and request.namespace):
            return 0
        self.add(request.namespace, "hints", 1)
        return request.visit

    def add(self, namespace: str, name: str, amount: int) -> None:
        self._of(namespace)[name] += amount

    def _of(self, namespace: str) -> dict[str, int]:
        if namespace not in self._namespaces:
            self._namespaces[namespace] = dict.fromkeys(p.COUNTERS, 0)
            if len(self._namespaces) > MAX_SPACES:
                self._namespaces.popitem(last=False)
        self._namespaces.move_to_end(namespace)
        return self._namespaces[namespace]

    def looked_up(self, request: Lookups, match: p.Match, length: int, ranges: p.Ranges) -> None:
        counts, counted = self._of(match.spaces[0].namespace), request.counted
        found = {tier: min(stop, length) - start for tier, (start, stop) in ranges.items()}
        found["hit"] = length - sum(max(pages, 0) for pages in found.values())
        if not request.namespace:
            request.namespace = match.spaces[0].namespace
            found["miss"] = len(match.keys) - found["hit"]
            counts["lookups"] += 1
            self._lookups += 1
        else:  # what was a miss stays one, even if it has arrived since
            found["hit"] = min(found["hit"], len(match.keys) - counted.get("miss", 0))
        tokens = gcd(*(space.page_size for space in match.spaces))
        for name, pages in found.items():
            if (more := pages - counted.get(name, 0)) > 0:
                counted[name] = pages
                counts[f"{name}_pages"] += more
                counts[f"{name}_tokens"] += more * tokens
                self._hit_pages += more * (name == "hit")

    def status(self, clients: int, tiers: list[p.TierStatus]) -> p.Status:
        pool, room, table = self._pool, self._pool.room, self._pool.spaces
        tallies = table.tallies[: len(table.table)]
        numbers: dict[str, list[int]] = {name: [] for name in self._namespaces}
        spaces = []
        for number in np.flatnonzero(tallies["bytes"] | tallies["evicted"].any(axis=1)).tolist():
            space, (pages, size) = table.table[number], tallies[["pages", "bytes"]][number].item()
            numbers.setdefault(space.namespace, []).append(number)
            if pages:
                spaces.append(
                    p.SpaceStatus(space.namespace, space.layout, space.page_bytes, pages, size)
                )
        namespaces = [
            p.NamespaceStatus(
                name,
                pages=int(own["pages"].sum()),
                used_bytes=int(own["bytes"].sum()),
                quota_bytes=table.quotas[table.share(name)] or None,
                counts=self._namespaces.get(name, dict.fromkeys(p.COUNTERS, 0)).copy(),
                evicted_by_age=own["evicted"].sum(axis=0).tolist(),
                evicted_age_s=float(own["idle_seconds"].sum()),
            )
            for name, each in numbers.items()
            for own in [tallies[each]]
        ]
        return p.Status(
            capacity_bytes=pool.header.capacity,
            used_bytes=pool.header.capacity - room.holes.bytes,
            pages=sum(space.pages for space in spaces),
            max_pages=pool.header.max_pages,
            leased_pages=pool.index.pins,
            leases=sum(map(len, pool.leases.by_client.values())),
            clients=clients,
            spaces=spaces,
            lookups=self._lookups,
            hit_pages=self._hit_pages,
            evicted_pages=room.evicted_pages,
            evicted_bytes=room.evicted_bytes,
            moved_bytes=room.moved_bytes,
            namespaces=namespaces,
            tiers=tiers,
        )
