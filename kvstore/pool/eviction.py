"""What a page is worth keeping: the hits to expect from it for each second that it stays.

`csrc/history.c` sorts visits into kinds, and counts how long their pages waited and when they were
used again. From that, this learns the chance of a return at each age, and ranks kinds and ages.
"""

from collections import OrderedDict
from collections.abc import Generator, Iterator
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import ffi, lib
from ..keys import KEY_BYTES, Keys

POLICIES = ("density", "lru")
# The pause before a visit, its session's usual pause, its new pages, what others took of it, why
# its request finished, and how much that generated. The last two are 0 without a hint.
FEATURES = (5, 4, 3, 3, 6, 8)
GAP, PACE, GROWN, SHAPE, REASON, OUTPUT = range(len(FEATURES))
FACTORS = [[REASON], [OUTPUT], [GAP], [PACE], [SHAPE], [GROWN]]
FACTORS += [[REASON, other] for other in (OUTPUT, GAP, PACE, SHAPE)]

VISITS = 2**17  # that are remembered
LEARN_S, BUSY = (60.0, 10.0), 64  # between lessons, which is less once so many visits have come
HALF_LIFE_S = 3 * 3600.0
EVIDENCE = 50  # returns, before which the oldest goes
PRIOR = 1.5  # returns, at which a factor is halfway from 1 to what they say
DOUBT = 30  # the sum of `_misfit` at which all that was learned is dropped
STEP = 2**13  # visits in a step of learning, during which the daemon answers nobody
VERDICTS, VERDICT_S, NO_VERDICT = 4096, 10.0, (-inf, 0, 0)

AGES = np.arange(lib.KV_AGES)
WIDTHS = np.diff(2 ** (AGES / 2), prepend=0).astype(np.float32)  # in seconds
# An age learns from its neighbours.
NEAR = np.round(0.4 ** np.subtract.outer(AGES, AGES) ** 2, 3).astype(np.float32)

Floats = NDArray[np.float32]


class History:
    """With the policy "lru" nothing is ever worth more than anything else, so the oldest goes."""

    def __init__(self, max_pages: int, policy: str) -> None:
        self._learns, self._learned = policy == "density", -1.0
        self._lesson: Iterator[bool] = iter(())
        self._reasons = {"": 0}
        # By kind and age. Counts are pages reused and page-seconds waited; C adds to the fresh.
        self._fresh, self._counts = np.zeros((2, 2, prod(FEATURES), len(AGES)), np.float32)
        self._chances, self._worth = np.zeros_like(self._counts)
        self._returns = self._doubt = 0.0
        self._ranking, self._since = False, 0  # the last visit before the last lesson
        self._states = np.zeros(prod(FEATURES), np.uint8)
        self._ghosts = np.zeros(2 << (max_pages - 1).bit_length(), np.uint64)
        self._visits = np.zeros(VISITS * ffi.sizeof("kv_visit"), np.uint8)
        reused, waited, worth = map(_floats, (*self._fresh, self._worth))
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
        """Take one short step of a lesson, or begin one if it is time."""
        self._now = now
        if self._learned < 0:
            self._learned = now
        if not self._learns or next(self._lesson, False):
            return
        busy = (self.native.last - self._since) % 2**32 >= BUSY
        if now - self._learned >= LEARN_S[busy]:
            self._lesson = self._study(0.5 ** ((now - self._learned) / HALF_LIFE_S))
            self._learned = now

    def abstain(self, now: float) -> None:
        """Be LRU, and learn nothing for now."""
        self._lesson, self._learned = iter(()), now
        if self._ranking:
            self._forget()

    def _forget(self) -> None:
        self._counts[:] = self._worth[:] = self._returns = self._doubt = 0
        self._ranking, self.native.average = False, [0] * len(AGES)

    def _study(self, fade: float) -> Iterator[bool]:
        native, since, self._since = self.native, self._since, self.native.last
        for start in range(0, min(native.last + 1, VISITS), STEP):
            lib.kv_settle(native, start, min(STEP, VISITS), self._now)
            yield True
        kinds = np.flatnonzero(self._states)
        fresh, returns = self._fresh.take(kinds, axis=1), native.returns
        self._fresh[:, kinds] = native.returns = 0
        yield True
        if self._ranking and returns:
            reused, waited = _in_returns(fresh, returns)
            yield True
            self._doubt = max(self._doubt + _misfit(self._chances[kinds], reused, waited), 0)
        if self._doubt > DOUBT:  # the workload has changed, so begin again as after a restart
            self._forget()
            native.first = min(since, native.first, key=lambda at: (native.last - at) % 2**32)
            return
        yield True
        for table, counts in zip(self._counts, fresh, strict=True):
            counts += table[kinds] * fade
            counts[counts < 1e-9] = 0  # a wait may have been taken back, and denormals are slow
            table[kinds] = counts
        self._returns = self._returns * fade + returns
        reused, waited = _in_returns(fresh, self._returns)
        if reused.sum() <= EVIDENCE:
            return
        yield True
        chances = yield from _chances(kinds, reused, waited)
        self._chances[:], self._chances[kinds] = chances[-1], chances[:-1]
        for start in range(0, len(chances), STEP // 16):
            yield True
            chances[start:][: STEP // 16] = _densities(chances[start:][: STEP // 16])
        self._worth[kinds], native.average = chances[:-1], chances[-1].tolist()
        self._states[kinds] |= lib.KV_RANKED
        self._ranking = True


def _in_returns(counts: Floats, squares: float) -> tuple[Floats, Floats]:
    """Pages that return together count as one, and a wait counts in spans of its age."""
    size = max(squares / max(float(counts[0].sum()), 1), 1)
    return counts[0] / size, counts[1] / (size * WIDTHS)


def _misfit(chances: Floats, reused: Floats, waited: Floats) -> float:
    """How much likelier new returns are by their own average at each age than by what was learned:
    a log ratio, less the head start that hindsight has."""
    waited, seen, some = np.maximum(waited, 0, out=waited), reused.sum(axis=0), reused > 0
    foresight = (reused[some] * np.log(chances[some] + 0.01)).sum() - (chances * waited).sum()
    average = seen / np.maximum(waited.sum(axis=0), seen / 4 + 1e-9)
    hindsight = (seen * np.log(average + 0.01) - seen).sum()
    return float(hindsight - foresight - np.count_nonzero(seen))


def _chances(
    kinds: NDArray[np.intp], reused: Floats, waited: Floats
) -> Generator[bool, None, Floats]:
    """How often each kind returns in the span of each age, and in a last row how often any does.

    That is the average times a factor for each feature, fitted by turns. So a rare kind learns
    from those that are like it, and a feature that tells nothing has a factor near 1.
    """
    features = np.array(np.unravel_index(kinds, FEATURES))
    average = reused.sum(axis=0) @ NEAR / (waited.sum(axis=0) @ NEAR + 1)
    chances = np.tile(average, (len(kinds) + 1, 1))
    factors = np.ones((len(FACTORS), max(FEATURES) ** 2 + 1, len(AGES)), np.float32)
    for names, factor in 2 * [*zip(FACTORS, factors, strict=True)]:
        sizes = [FEATURES[name] for name in names]
        groups = np.asarray(np.ravel_multi_index(features[names], sizes)) + 1
        if REASON in names or OUTPUT in names:  # a running request may yet end in any way
            groups *= features[OUTPUT] > 0
        seen, expected = (_sums(each, groups, factor) for each in (reused, chances[:-1] * waited))
        fitted = (seen @ NEAR + PRIOR) / (expected / factor @ NEAR + PRIOR)
        fitted[0] = 1
        chances[:-1] *= (fitted / factor).take(groups, axis=0)
        factor[:] = fitted
        yield True
    return chances


def _sums(rows: Floats, groups: NDArray[np.intp], like: Floats) -> Floats:
    """Of the rows of each group. A large matrix product would wake the threads of BLAS."""
    sums = np.zeros_like(like)
    lib.kv_sum_rows(*map(_floats, (sums, rows)), ffi.from_buffer("int64_t[]", groups), len(rows))
    return sums


def _floats(array: Floats) -> Any:
    return ffi.from_buffer("float[]", array)


def _densities(chances: Floats) -> Floats:
    """For each age, the most hits for each second of keeping a page, up to any later age."""
    each = np.maximum(chances.T, 1e-9, dtype=float, order="C")
    stay, hit = np.exp(-np.minimum(each, 20)), -np.expm1(-each)
    cost = hit / each * WIDTHS[:, None]
    best, hits, costs = hit / cost, hit, cost
    for ahead in AGES[1:]:
        hits = hit[:-ahead] + stay[:-ahead] * hits[1:]
        costs = cost[:-ahead] + stay[:-ahead] * costs[1:]
        np.maximum(best[:-ahead], hits / costs, out=best[:-ahead])
    return np.asarray(best.T)


class Verdicts:
    """How far each recent store was let in. Ranks ask one by one and chunks follow each other, but
    a shard is useless without the others, and a page without its parent."""

    def __init__(self) -> None:
        # By visit and last key: when, how many keys the store had, and how many were let in.
        self._recent: OrderedDict[tuple[int, bytes], tuple[float, int, int]] = OrderedDict()

    def earlier(self, visit: int, keys: Keys, now: float) -> int | None:
        """How many of these keys may displace others, if that is decided."""
        time, length, cut = self._recent.get((visit, bytes(keys.data[-KEY_BYTES:])), NO_VERDICT)
        if now - time < VERDICT_S and length == len(keys):
            return cut
        time, length, cut = self._recent.get((visit, bytes(keys.data[:KEY_BYTES])), NO_VERDICT)
        return 0 if now - time < VERDICT_S and cut < length else None

    def note(self, visit: int, keys: Keys, now: float, cut: int) -> None:
        self._recent[visit, bytes(keys.data[-KEY_BYTES:])] = now, len(keys), cut
        if len(self._recent) > VERDICTS:
            self._recent.popitem(last=False)
