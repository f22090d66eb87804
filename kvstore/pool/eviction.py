"""What a page is worth keeping: the hits to expect from it for each second that it stays.

`csrc/history.c` sorts visits into kinds, and counts how long their pages waited and when they were
used again. From that, this learns the chance of a return at each age, and ranks kinds and ages.
"""

from math import prod

import numpy as np
from numpy.typing import NDArray

from .._native import ffi, lib

POLICIES = ("density", "lru")
# The pause before a visit, its session's usual pause, its new pages, what others took of it, why
# its request finished, and how much that generated. The last two are 0 without a hint.
FEATURES = (5, 4, 3, 3, 6, 8)
GAP, PACE, GROWN, SHAPE, REASON, OUTPUT = range(len(FEATURES))
FACTORS = [[REASON], [OUTPUT], [GAP], [PACE], [SHAPE], [GROWN]]
FACTORS += [[REASON, other] for other in (OUTPUT, GAP, PACE, SHAPE)]

VISITS = 2**17  # that are remembered
LEARN_S, HALF_LIFE_S = 60.0, 3 * 3600.0
EVIDENCE = 50  # returns, before which the oldest goes
PRIOR = 1.5  # returns, at which a factor is halfway from 1 to what they say

AGES = np.arange(lib.KV_AGES)
WIDTHS = np.diff(2 ** (AGES / 2), prepend=0)  # in seconds
NEAR = np.round(0.4 ** np.subtract.outer(AGES, AGES) ** 2, 3)  # an age learns from its neighbours

Floats = NDArray[np.floating]


class History:
    """With the policy "lru" nothing is ever worth more than anything else, so the oldest goes."""

    def __init__(self, max_pages: int, policy: str) -> None:
        self._learns, self._learned = policy == "density", -1.0
        self._reasons = {"": 0}
        self._tables = np.zeros((3, prod(FEATURES), len(AGES)), np.float32)
        self._states = np.zeros(prod(FEATURES), np.uint8)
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
                "states": ffi.from_buffer("uint8_t[]", self._states),
            },
        )

    def finish(self, visit: int, reason: str, output_tokens: int, now: float) -> None:
        """Reasons mean nothing here but what follows them. Late ones share the last number."""
        other = FEATURES[REASON] - 1
        if len(self._reasons) < other:
            self._reasons.setdefault(reason, len(self._reasons))
        lib.kv_finish(self.native, visit, self._reasons.get(reason, other), output_tokens, now)

    def learn(self, now: float) -> None:
        """It does something only once in a while, and not in the first."""
        if self._learned < 0:
            self._learned = now
        if not self._learns or now - self._learned < LEARN_S:
            return
        lib.kv_settle(self.native, now)
        kinds = np.flatnonzero(self._states)
        reused, waited = self._tables[:2, kinds].astype(float)
        size = self.native.returns / max(reused.sum(), 1)  # pages that return together count as one
        if reused.sum() > EVIDENCE * size:
            worth = _densities(_chances(kinds, reused / size, waited / size))
            self._tables[2, kinds], self.native.average = worth[:-1], worth[-1].tolist()
            self._states[kinds] |= lib.KV_RANKED
        fade = 0.5 ** ((now - self._learned) / HALF_LIFE_S)
        self._tables[:2, kinds] *= fade
        self.native.returns *= fade
        self._learned = now


def _chances(kinds: NDArray[np.intp], reused: Floats, waited: Floats) -> Floats:
    """How often each kind returns in the span of each age, and in a last row how often any does.

    That is the average times a factor for each feature, fitted by turns. So a rare kind learns
    from those that are like it, and a feature that tells nothing has a factor near 1.
    """
    features, waited = np.array(np.unravel_index(kinds, FEATURES)), waited / WIDTHS
    average = reused.sum(axis=0) @ NEAR / (waited.sum(axis=0) @ NEAR + 1)
    chances, groups = np.tile(average, (len(kinds), 1)), []
    for names in FACTORS:
        values = np.ravel_multi_index(features[names], [FEATURES[name] for name in names])
        members = np.unique(values)[:, None] == values
        if REASON in names or OUTPUT in names:  # a running request may yet end in any way
            members &= features[OUTPUT] > 0
        groups.append((members.astype(float), np.ones((len(members), len(AGES)))))
    for members, factor in 2 * groups:
        expected = members @ (chances * waited) / factor
        fitted = (members @ reused @ NEAR + PRIOR) / (expected @ NEAR + PRIOR)
        chances *= 1 + members.T @ (fitted / factor - 1)
        factor[:] = fitted
    return np.vstack([chances, average])


def _densities(chances: Floats) -> Floats:
    """For each age, the most hits for each second of keeping a page, up to any later age."""
    chances = np.maximum(chances.T, 1e-9).copy()
    stay, hit = np.exp(-chances), -np.expm1(-chances)
    cost = hit / chances * WIDTHS[:, None]
    best, hits, costs = hit / cost, hit, cost
    for ahead in AGES[1:]:
        hits = hit[:-ahead] + stay[:-ahead] * hits[1:]
        costs = cost[:-ahead] + stay[:-ahead] * costs[1:]
        np.maximum(best[:-ahead], hits / costs, out=best[:-ahead])
    return np.asarray(best.T)
