"""What the daemon asks of its tiers, nearest first. Nothing here waits for one."""

import itertools
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from .. import protocol as p
from ..directory import FLUSHES, Directory
from ..keys import KEY_BYTES, Keys
from ..rules import rules_of
from ..space import Space
from . import messages as m
from .link import Link

MAX_JOBS, MAX_KEYS = 1024, 2**22  # in fetches under way or just done; past these none starts
SLOW_S = 1.0  # a tier that has not said by now what it has is passed over until it does
KEEP_S = 1.0  # a finished fetch answers repeats of its lookup
REFRESH_S = 30.0


@dataclass
class Job:
    order: m.Fetch
    since: float  # it was sent, or ended
    left: list[Link]  # tiers yet to be asked
    link: Link | None = None  # the one that is at work
    started: int = 0  # which of that one's processes
    coming: int = 0
    ranges: p.Ranges = field(default_factory=dict)


class Lower:
    def __init__(self, directory: Directory, tiers: dict[str, dict[str, Any]]) -> None:
        """tiers: each one's name, and the arguments of its class."""
        self._directory, self._stamps = directory, {}
        if directory.file(FLUSHES).exists():
            self._stamps = directory.read(FLUSHES, dict[str, int])
        flush = m.Flush(self._stamps)
        self.links = [Link(name, directory.path, each, flush) for name, each in tiers.items()]
        self._jobs: dict[object, Job] = {}
        self._keys, self._numbers = 0, itertools.count()
        self._offered: OrderedDict[object, float] = OrderedDict()
        self._slow: dict[Link, int] = {}

    @property
    def flushed(self) -> int:
        return max(self._stamps.values(), default=0)

    def put(self, space: Space, keys: Keys) -> None:
        for link in self.links:
            link.send(m.Put(space, keys))

    def looked_up(self, match: p.Match, length: int, now: float) -> Job | None:
        """The fetch that may lengthen this lookup's hit, or has."""
        self.advance(now)
        spaces, keys = tuple(match.spaces), match.keys
        if length:  # a tier may have dropped, or never got, what has stayed in DRAM
            middle = KEY_BYTES << length.bit_length() - 1
            self._refresh(
                match, length, (spaces, bytes(keys.data[middle - KEY_BYTES : middle])), now
            )
        question = spaces, bytes(keys.data[-KEY_BYTES:]), len(keys), repr(match.windows)
        room = len(self._jobs) < MAX_JOBS and self._keys + len(keys) <= MAX_KEYS
        if question not in self._jobs and length < len(keys) and room:
            order = m.Fetch(next(self._numbers), match.spaces, Keys.join([keys]), match.windows)
            self._pass_on(self._jobs.setdefault(question, Job(order, now, [*self.links])), now)
            self._keys += len(keys)
        return self._jobs.get(question)

    def _refresh(self, match: p.Match, length: int, chain: object, now: float) -> None:
        if chain not in self._offered and len(self._offered) < 64 * MAX_JOBS:
            self._offered[chain] = now
            for rule in rules_of(match.spaces, match.windows):
                self.put(rule.space, match.keys.every(rule.span)[rule.needed(length)])

    def advance(self, now: float) -> None:
        """Take in the tiers' news."""
        news = {}
        for link in self.links:
            while link.news:
                progress = link.news.popleft()
                news[link, progress.job] = progress
                self._slow.pop(link, None)
        for question, job in list(self._jobs.items()):
            if job.link:
                self._follow(job, job.link, news.get((job.link, job.order.job)), now)
            elif now - job.since > KEEP_S:
                self._keys -= len(self._jobs.pop(question).order.keys)
        while self._offered and now - next(iter(self._offered.values())) > REFRESH_S:
            self._offered.popitem(last=False)

    def _follow(self, job: Job, link: Link, progress: m.Progress | None, now: float) -> None:
        if progress:
            job.coming = progress.stop - progress.start
            job.ranges[link.name] = progress.start, progress.stop
        if slow := job.coming == p.SEARCHING and now - job.since > SLOW_S:
            self._slow[link] = job.started
        if slow or (progress and progress.done) or not link.report or link.starts != job.started:
            self._pass_on(job, now)

    def _pass_on(self, job: Job, now: float) -> None:
        job.link, job.coming, job.since = None, 0, now
        if any(stop == len(job.order.keys) for _, stop in job.ranges.values()):
            return
        while job.left and not job.link:
            link = job.left.pop(0)
            if link.report and self._slow.get(link) != link.starts and link.send(job.order):
                job.link, job.started, job.coming = link, link.starts, p.SEARCHING

    def flush(self, namespace: str | None) -> None:
        """It is recorded even with no tiers, since the next daemon may have some."""
        if namespace == "":
            return
        stamp = max(time.time_ns(), self.flushed + 1)
        stamps = {"": stamp} if namespace is None else {**self._stamps, namespace: stamp}
        self._directory.write(FLUSHES, stamps)
        self._stamps = stamps
        for link in self.links:
            link.send(m.Flush(stamps))

    def status(self) -> list[p.TierStatus]:
        return [
            p.TierStatus(
                link.name,
                up=report is not None and self._slow.get(link) != link.starts,
                flushed=report is not None and report.flushed == self.flushed,
                counts={"starts": link.starts, **(report.counts if report else {})},
            )
            for link in self.links
            for report in [link.report]
        ]

    def close(self) -> None:
        for link in self.links:
            link.close()
