"""What the daemon asks of its tiers, nearest first. Nothing here waits for one."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from .. import protocol as p
from ..directory import FLUSHES, Directory
from ..errors import Error
from ..keys import KEY_BYTES, Keys
from ..rules import rules_of
from ..space import Space
from . import messages as m
from .link import Link

MAX_JOBS, MAX_KEYS = 1024, 2**22  # in fetches under way or just done; past these none starts
SLOW_S = 1.0  # a tier that has not said by now what it has is passed over until it does
SILENT_S = 5.0  # and one that says nothing for this long is no longer waited for
KEEP_S = 1.0  # a finished fetch answers repeats of its lookup
REFRESH_S = 30.0
START_S, STOP_S = 30.0, 5.0  # the most that tiers delay the daemon's "ready", and its end


class Flushes(msgspec.Struct):
    """Flushes are numbered, so that no clock matters and each reaches each tier once."""

    numbers: dict[str, int] = {}  # as in `messages.Flush`
    applied: dict[str, int] = {}  # for each tier's place


@dataclass
class Job:
    order: m.Fetch
    since: float  # it was sent, or ended
    left: list[Link]  # tiers yet to be asked
    link: Link | None = None  # the one that is at work
    started: int = 0  # which of that one's processes
    coming: int = 0
    ranges: p.Ranges = field(default_factory=dict)
    askers: set[str | None] = field(default_factory=set)  # request ids


class Lower:
    def __init__(self, directory: Directory, tiers: dict[str, dict[str, Any]]) -> None:
        """tiers: each one's name, and the arguments of its class."""
        self._directory, saved = directory, Flushes()
        if directory.file(FLUSHES).exists():
            saved = directory.read(FLUSHES, Flushes)
        self._flushes, self.flushed = saved, max(saved.numbers.values(), default=0)
        self.links = [
            Link(name, directory.path, options, saved.numbers, saved.applied)
            for name, options in tiers.items()
        ]
        self._jobs: dict[object, Job] = {}  # by what their lookups ask
        self._working: dict[int, Job] = {}  # by number
        self._keys, self._numbers = 0, itertools.count()
        self._offered: OrderedDict[object, float] = OrderedDict()
        self._slow: dict[Link, int] = {}

    def started(self) -> Callable[[], bool]:
        """A test for when a lookup can count on the tiers, as far as they work."""
        end = time.monotonic() + START_S
        return lambda: all(link.tried for link in self.links) or time.monotonic() > end

    def stop(self) -> Callable[[], bool]:
        """Have the tiers finish their puts. Returns a test for when to wait no more."""
        for link in self.links:
            link.stop()
        end = time.monotonic() + STOP_S
        return lambda: not any(link.running for link in self.links) or time.monotonic() > end

    def put(self, space: Space, keys: Keys) -> None:
        """Pages that an engine has just stored."""
        for link in self.links:
            link.send(m.Put(space, keys, keep=True))

    def looked_up(self, match: p.Match, length: int, now: float) -> Job | None:
        """The fetch that may lengthen this lookup's hit, or has."""
        self._take_news(now)
        spaces, keys = tuple(match.spaces), match.keys
        if length:  # a tier may have dropped, or never got, what has stayed in DRAM
            middle = KEY_BYTES << length.bit_length() - 1
            chain = spaces, bytes(keys.data[middle - KEY_BYTES : middle])
            if chain not in self._offered and len(self._offered) < 64 * MAX_JOBS:
                self._offered[chain] = now
                self._offer(match, length, self.links)
        question = spaces, bytes(keys.data[-KEY_BYTES:]), len(keys), repr(match.windows)
        job = self._jobs.get(question)
        stale = job and not job.link and match.request_id not in job.askers
        room = len(self._jobs) < MAX_JOBS and self._keys + len(keys) <= MAX_KEYS
        if length < len(keys) and (stale or (room and not job)):
            order = m.Fetch(next(self._numbers), match.spaces, Keys.join([keys]), match.windows)
            self._keys += 0 if job else len(keys)
            self._jobs[question] = job = Job(
                order, now, [*self.links], askers=job.askers if job else set()
            )
            self._pass_on(job, now)
        if job and job.link and len(job.askers) < MAX_JOBS:
            job.askers.add(match.request_id)
        return job

    def _offer(self, lookup: p.Match | m.Fetch, length: int, links: list[Link]) -> None:
        """A shared tier gets none of these pages, which another node may have flushed."""
        for rule in rules_of(lookup.spaces, lookup.windows):
            keys = lookup.keys.every(rule.span)[rule.needed(length)]
            for link in links:
                link.send(m.Put(rule.space, keys, keep=not link.shared))

    def _take_news(self, now: float) -> None:
        for link in self.links:
            while link.news:
                self._slow.pop(link, None)
                progress = link.news.popleft()
                if (job := self._working.get(progress.job)) and job.link is link:
                    self._follow(job, link, progress)
                    if progress.done:
                        self._pass_on(job, now)

    def advance(self, now: float) -> None:
        """What time brings. It looks at every job, so it is not for each request."""
        self._take_news(now)
        for question, job in list(self._jobs.items()):
            if job.link:
                self._watch(job, job.link, now)
            elif now - job.since > KEEP_S:
                self._keys -= len(self._jobs.pop(question).order.keys)
        while self._offered and now - next(iter(self._offered.values())) > REFRESH_S:
            self._offered.popitem(last=False)
        for link in self.links:
            if link.applied != self._flushes.applied.get(link.place, 0):
                self._flushes.applied[link.place] = link.applied
                with suppress(Error, OSError):  # the next daemon would flush the tier again
                    self._directory.write(FLUSHES, self._flushes)

    def _follow(self, job: Job, link: Link, progress: m.Progress) -> None:
        job.coming = progress.stop - progress.start
        job.ranges[link.name] = progress.start, progress.stop
        if progress.done and job.coming:
            self._offer(job.order, progress.stop, self.links[: self.links.index(link)])

    def _watch(self, job: Job, link: Link, now: float) -> None:
        if slow := job.coming == p.SEARCHING and now - job.since > SLOW_S:
            self._slow[link] = job.started
        gone = not link.report or link.starts != job.started or now - link.heard > SILENT_S
        if gone or (slow and job.left):
            self._pass_on(job, now)

    def _serving(self, link: Link, now: float) -> bool:
        awake = link.report is not None and now - link.heard <= SILENT_S
        return awake and self._slow.get(link) != link.starts

    def _pass_on(self, job: Job, now: float) -> None:
        job.link, job.coming, job.since = None, 0, now
        self._working.pop(job.order.job, None)
        if any(stop == len(job.order.keys) for _, stop in job.ranges.values()):
            return
        while job.left and not job.link:
            link = job.left.pop(0)
            if self._serving(link, now) and link.send(job.order):
                job.link, job.started, job.coming = link, link.starts, p.SEARCHING
                self._working[job.order.job] = job

    def flush(self, namespace: str | None) -> None:
        """It is recorded even with no tiers, since the next daemon may have some."""
        if namespace == "":
            return
        kept = {} if namespace is None else self._flushes.numbers
        flushes = Flushes(kept | {namespace or "": self.flushed + 1}, self._flushes.applied)
        self._directory.write(FLUSHES, flushes)
        self._flushes, self.flushed = flushes, self.flushed + 1
        for link in self.links:
            link.flush(flushes.numbers)

    def status(self) -> list[p.TierStatus]:
        return [
            p.TierStatus(
                link.name,
                up=self._serving(link, time.monotonic()),
                flushed=link.applied == self.flushed,
                counts={"starts": link.starts, **(report.counts if report else {})},
            )
            for link in self.links
            for report in [link.report]
        ]

    def close(self) -> None:
        for link in self.links:
            link.close()
