"""What a page is worth keeping: the hits to expect from it for each second that it stays.

`csrc/history.c` sorts visits into kinds, and counts how long their pages waited and when they were
used again. From that, this learns the chance of a return at each age, and ranks kinds and ages.
"""

import os
from math import prod

import numpy as np
from numpy.typing import NDArray

from .._native import ffi, lib

POLICIES = ("density", "lru")
# The pause before a visit, its turn, its new pages, what others took of it, why its request
# finished, and how much that generated.
FEATURES = (5, 3, 3, 3, 6, 4)
REASONS = FEATURES[4]
WIDTHS = np.diff(2 ** (np.arange(lib.KV_AGES) / 2), prepend=0)  # of the age buckets, in seconds
VISITS = 2**17
LEARN_S, HALF_LIFE_S = 30.0, float(os.environ.get("HL", 3600.0))
PRIOR = float(
    os.environ.get("PRIOR", 2.0)
)  # returns that a feature needs before it counts as much as the average does
SPREAD = float(os.environ.get("SPREAD", 0.5))

Floats = NDArray[np.floating]


class History:
    """With the policy "lru" nothing is ever worth more than anything else, so the oldest goes."""

    def __init__(self, max_pages: int, policy: str) -> None:
        self._learns, self._learned = policy == "density", 0.0
        self._reasons = {"": 0}
        self._tables = np.zeros((3, prod(FEATURES), len(WIDTHS)), np.float32)
        self._ghosts = np.zeros(2 << (max_pages - 1).bit_length(), np.uint64)
        self._visits = np.zeros(VISITS * ffi.sizeof("kv_visit"), np.uint8)
        reused, waited, worth = (ffi.from_buffer("float[]", table) for table in self._tables)
        self.native = ffi.new(
            "kv_history *",
            {
                "visits": ffi.from_buffer("kv_visit[]", self._visits),
                "visit_mask": VISITS - 1,
                "ghosts": ffi.from_buffer("uint64_t[]", self._ghosts),
                "ghost_mask": len(self._ghosts) - 1,
                "reused": reused,
                "waited": waited,
                "worth": worth,
            },
        )

    def finish(self, visit: int, reason: str, output_tokens: int, now: float) -> None:
        """Reasons mean nothing here but what follows them. Late ones share the last number."""
        if reason not in self._reasons and len(self._reasons) < REASONS - 1:
            self._reasons[reason] = len(self._reasons)
        number = self._reasons.get(reason, REASONS - 1)
        lib.kv_finish(self.native, visit, number, output_tokens, now)

    def learn(self, now: float) -> None:
        if not self._learns or now - self._learned < LEARN_S:
            return
        lib.kv_settle(self.native, now)
        reused, waited, worth = self._tables
        if total := reused.sum():
            size = self.native.returns / total  # pages return together, so they count as one
            kinds = np.flatnonzero(waited.any(axis=1))
            found = _densities(_chances(kinds, reused[kinds] / size, waited[kinds] / size))
            worth[:], worth[kinds] = found[-1], found[:-1]
            fade = 0.5 ** (min(now - self._learned, 10 * LEARN_S) / HALF_LIFE_S)
            self._tables[:2] *= fade
            self.native.returns *= fade
        self._learned = now


def _smooth(counts: Floats) -> Floats:
    ages = np.arange(len(WIDTHS))
    return counts @ SPREAD ** (np.abs(ages[:, None] - ages) ** 2)


def _chances(kinds: NDArray[np.intp], reused: Floats, waited: Floats) -> Floats:
    """Each kind's rate of return at each age: the average rate, times a factor for each feature.
    The last row is the average."""
    waited = waited / WIDTHS
    values = np.unravel_index(kinds, FEATURES)
    members = [np.arange(n)[:, None] == value for n, value in zip(FEATURES, values, strict=True)]
    base = _smooth(reused.sum(axis=0)) / (
        _smooth(waited.sum(axis=0)) + float(os.environ.get("EPS", 1))
    )
    expected = waited * base
    factors = [np.ones((n, len(WIDTHS))) for n in FEATURES]
    for _ in range(3):
        for factor, member, value in reversed([*zip(factors, members, values, strict=True)]):
            expected /= factor[value]
            factor[:] = (_smooth(member @ reused) + PRIOR) / (_smooth(member @ expected) + PRIOR)
            expected *= factor[value]
    chances = base * np.prod([f[value] for f, value in zip(factors, values, strict=True)], axis=0)
    return np.vstack([chances, base])


def _densities(chances: Floats) -> Floats:
    """For each age, the most hits for each second of keeping a page, up to any later age."""
    chances = np.maximum(chances.T, 1e-9).astype(np.float32)
    stay = np.exp(-chances)
    hit = -np.expm1(-chances)
    cost = hit / chances * WIDTHS[:, None].astype(np.float32)
    best, hits, costs = hit / cost, hit, cost
    for ahead in range(1, len(WIDTHS)):
        hits = hit[:-ahead] + stay[:-ahead] * hits[1:]
        costs = cost[:-ahead] + stay[:-ahead] * costs[1:]
        np.maximum(best[:-ahead], hits / costs, out=best[:-ahead])
    return np.asarray(best.T)
