"""Workloads for eviction, the best that any policy can do on them, and engines' ways to call."""

import heapq
import itertools
import math
import tempfile
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore import Space
from kvstore.directory import Directory
from kvstore.keys import Keys
from kvstore.pool import files
from kvstore.pool.pool import Pool
from kvstore.replay.traces import Trace

HOUR, LONGEST_GAP_S, CHUNK = 3600, 300, 128  # a chunk of prefill is in pages


class Call(NamedTuple):
    time: float
    prompt: NDArray[np.integer]  # an id for each page, to which `base` is added
    base: int = 0
    reason: str = ""
    output_tokens: int = 0
    seconds: float = 0.0
    reply: NDArray[np.integer] = np.empty(0, np.int32)


def session(trace: Trace) -> list[Call]:
    """In start order, without long gaps. A reply's pages are those that the next prompt adds."""
    requests = sorted(trace.requests, key=lambda request: request.start)
    starts = np.array([request.start for request in requests])
    gaps = np.minimum(np.diff(starts, prepend=starts[0]), LONGEST_GAP_S)
    times, calls = dict(zip(requests, gaps.cumsum().tolist(), strict=True)), []
    after = {r.previous: r for r in requests if r.previous and r.previous.agent == r.agent}
    for request, time in times.items():
        prompt, output = request.blocks, request.output_tokens
        then = after.get(request, request)
        seconds = min(request.duration or output / 60, max(0.9 * (times[then] - time), 0))
        extends = np.array_equal(then.blocks[: len(prompt)], prompt)
        reply = then.blocks[len(prompt) :][: extends * output // trace.block_size]
        calls.append(Call(time, prompt, 0, request.stop, output, seconds, reply))
    return calls


def lanes(traces: list[Trace], end: float, count: int = 32) -> list[Call]:
    """Each lane plays one session after another, with pages of their own."""
    sessions, calls, base = [(session(each), each.block_count) for each in traces], [], 0
    for lane in range(count):
        start, turn = 60.0 * lane, 7 * lane
        while start < end:
            played, pages = sessions[turn % len(sessions)]
            calls += [call._replace(time=start + call.time, base=base) for call in played]
            start, turn, base = calls[-1].time + 10, turn + 1, base + pages
    return sorted(calls, key=lambda call: call.time)


def then(first: list[Call], time: float, second: list[Call]) -> list[Call]:
    """One workload until `time`, and the other from its start."""
    base = 1 + max(call.base + int(call.prompt.max(initial=0)) for call in first)
    later = [call._replace(time=call.time + time, base=call.base + base) for call in second]
    return [call for call in first if call.time < time] + later


class Workload:
    """Calls from `start` to `end` are measured. Every prompt begins with `shared` common pages."""

    def __init__(
        self, calls: list[Call], start: float = 0, end: float = math.inf, shared: int = 0
    ) -> None:
        self.calls, self.end, self._head = calls, end, np.arange(shared)
        self.measured = np.array([start <= call.time < end for call in calls])
        self.lengths = np.array([shared + len(call.prompt) for call in calls])

    def ids(self, call: Call, reply: bool = False) -> NDArray[np.int64]:
        own = np.concatenate([call.prompt, call.reply]) if reply else call.prompt
        return np.concatenate([self._head, own + np.int64(call.base + len(self._head))])

    @cached_property
    def _needs(self) -> list[list[tuple[int, int]]]:
        """For each call: which later calls are the next to need its pages, and how many each."""
        highest = max(call.base + int(call.prompt.max(initial=0)) for call in self.calls)
        following, needs = np.zeros(highest + len(self._head) + 1, np.int32), []
        for number in reversed(range(len(self.calls))):
            users = following[ids := self.ids(self.calls[number])]
            ends = np.flatnonzero(np.diff(users, append=0)) + 1
            needs.append([*zip(users[ends - 1].tolist(), np.diff(ends, prepend=0), strict=True)])
            following[ids] = number
        return needs[::-1]

    def belady(self, pages: float) -> tuple[NDArray[np.int64], float]:
        """Each call's hit if what is needed last goes first, and the mean of the pages kept."""
        kept, furthest, total, totals = np.zeros(len(self.calls), np.int64), [], 0, []
        for number, needs in enumerate(self._needs):
            total -= kept[number]
            for user, count in needs:
                kept[user] += count
                total += count
                heapq.heappush(furthest, -user)
            while total > pages:
                gone = min(kept[-furthest[0]], total - pages)
                kept[-furthest[0]] -= gone
                total -= gone
                if not kept[-furthest[0]]:
                    heapq.heappop(furthest)
            totals.append(total)
        return kept, float(np.mean(totals, where=self.measured))

    @cached_property
    def ideal(self) -> tuple[NDArray[np.int64], float]:
        """An endless cache's hits, and the working set: the pages that will be used again."""
        return self.belady(math.inf)

    def avoidable(self, hits: NDArray[np.int64]) -> float:
        """The share of all prompts' pages that an endless cache would have saved."""
        missed = np.maximum(self.ideal[0] - hits, 0)
        return float(missed[self.measured].sum() / self.lengths[self.measured].sum())


class Model(NamedTuple):
    shards: int = 1  # ranks that each store their own
    split: int = 1  # ranks that share the writing of one copy
    window: int = 0  # of a second group of layers; 1 is a state, kept where a store ends
    state_bytes: int = 64


class Player:
    """Takes a workload through a real pool that has room for `pages` keys. A request is instant."""

    def __init__(
        self,
        work: Workload,
        pages: float,
        eviction: str = "density",
        hints: bool = False,
        model: Model = Model(),  # noqa: B008
        restart_s: float = math.inf,
    ) -> None:
        self.work, self.model, self._hints, self._restart_s = work, model, hints, restart_s
        self._eviction, self._size = eviction, int(pages) * model.shards * (1 + bool(model.window))
        self.chains = [Space("bench", f"rank {rank}", 64) for rank in range(model.shards)]
        self.windows = [Space("bench", "window", model.state_bytes, window=1)] * bool(model.window)
        self.hits, self.now = np.zeros(len(work.calls), np.int64), 0.0
        self._leases = itertools.count()

    def play(self) -> NDArray[np.int64]:
        """Returns each call's hit."""
        calls = [*enumerate(self.work.calls)]
        due = [(c.time, i, self._served(i, c)) for i, c in calls if c.time < self.work.end]
        with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="kvstore-bench-") as path:
            files.create(directory := Directory(path), 64 * self._size, self._size)
            restart = 0.0
            while due:
                self.now, number, steps = heapq.heappop(due)
                if self.now >= restart:
                    self.pool, restart = Pool(directory, self._eviction), restart + self._restart_s
                if (pause := next(steps, None)) is not None:
                    heapq.heappush(due, (self.now + pause, number, steps))
        return self.hits

    def _served(self, number: int, call: Call) -> Iterator[float]:
        ids = self.work.ids(call, reply=True)
        keys = np.repeat(ids, 4).view(np.uint8).reshape(-1, 32)
        visit = yield from self.request(number, keys, len(ids) - len(call.reply), call.seconds)
        if self._hints:
            self.pool.history.finish(visit, call.reason, call.output_tokens, self.now)

    def request(
        self, number: int, keys: np.ndarray, prompt: int, seconds: float
    ) -> Iterator[float]:
        """Yields pauses, and returns its visit."""
        self.hits[number], visit = self.match(keys[:prompt])
        self.store(keys, self.hits[number], prompt)
        yield 0
        return visit

    def match(self, keys: np.ndarray, visit: int = 0) -> tuple[int, int]:
        windows = [0] * len(self.chains) + [self.model.window] * len(self.windows)
        spaces = self.chains + self.windows
        found = self.pool.match(spaces, Keys.pack(keys), self.now, None, windows, visit)
        return found.length, found.visit

    def store(self, keys: np.ndarray, start: int, stop: int, head: bool = False) -> bool:
        """All ranks reserve, and then all commit. Returns whether the parent was gone."""
        if start == stop:
            return False
        parent, split = int(start > 0), self.model.split
        edges = [parent + (stop - start) * rank // split for rank in range(split + 1)]
        named, shares = Keys.pack(keys[start - parent : stop]), [*itertools.pairwise(edges)]
        writes = [(space, named, range(*share)) for space in self.chains for share in shares]
        last = Keys.pack(keys[stop - 1 if self.model.window == 1 else start : stop])
        writes += [(space, last, range(len(last))) for space in self.windows if not head]
        calls, rooms = [(*write, self.now, (1, next(self._leases))) for write in writes], []
        for call in calls:
            while (room := self.pool.reserve(*call)) is None:
                pass
            rooms.append(room)
        for call, room in zip(calls, rooms, strict=True):
            if len(room.offsets):
                self.pool.commit(*call)
            elif room.missing:
                self.pool.release(*call[-1])
        return bool(parent) and rooms[0].first_gone


class Vllm(Player):
    """It looks up the whole prompt, again when it has waited, and stores pages as they fill."""

    def request(
        self, number: int, keys: np.ndarray, prompt: int, seconds: float
    ) -> Iterator[float]:
        _, visit = self.match(keys[:prompt])
        yield seconds / 10
        self.hits[number], visit = self.match(keys[:prompt], visit)
        chunks = range(self.hits[number], prompt, CHUNK)
        for start in chunks:
            yield seconds / 10 / len(chunks)
            self.store(keys, start, min(start + CHUNK, prompt))
        for start in range(prompt, len(keys)):
            yield seconds * 0.8 / (len(keys) - prompt)
            self.store(keys, start, start + 1)
        return visit


class Sglang(Player):
    """It looks up and stores only what lies beyond HBM, which is an eighth of the working set."""

    def play(self) -> NDArray[np.int64]:
        self._in_hbm = Player(self.work, self.work.ideal[1] / 8, "lru").play()
        return super().play()

    def request(
        self, number: int, keys: np.ndarray, prompt: int, seconds: float
    ) -> Iterator[float]:
        held = self._in_hbm[number]
        found, visit = self.match(keys[held:prompt]) if held < prompt else (0, 0)
        self.hits[number] = held + found
        for start, stop, share in (held + found, prompt, 0.2), (prompt, len(keys), 0.8):
            yield seconds * share
            if self.store(keys, start, stop):
                self.store(keys, 0, start + 1, head=True)
        return visit
