"""One playing of a trace: which request falls due when. No two plays share a prefix."""

import heapq
from collections import defaultdict

import numpy as np

from .traces import Request, Trace, leading


class Play:
    def __init__(self, number: int, lane: int, trace: Trace, share: float = 0) -> None:
        """Its own clock reads 0 at that share of the recorded duration, where it starts."""
        self.number, self.lane, self.trace = number, lane, trace
        self.places = {request: place for place, request in enumerate(trace.requests)}
        self.block_count = trace.block_count
        self.primers: list[Request] = []  # the last earlier request of each agent that is active
        self._seen = np.zeros(self.block_count, bool)
        self._followers: defaultdict[Request, list[Request]] = defaultdict(list)
        self._waiting: dict[Request, tuple[int, float]] = {}  # for how many replies, and till when
        self._due: list[tuple[float, int]] = []
        starts = [request.start for request in trace.requests]
        at = min(starts) + share * float(np.ptp(starts))
        for request in (request for request in trace.requests if request.start >= at):
            before, due = request.previous, request.start - at if trace.timed else 0.0
            if before and before.start < at:
                due = min(request.pause, request.start - at)
                self.primers += [before] if before.agent == request.agent else []
            needs = [r for r in dict.fromkeys((before, *request.joins)) if r and r.start >= at]
            for need in needs:
                self._followers[need].append(request)
            self._wait(request, len(needs), due)

    @property
    def due(self) -> float | None:
        """When the next request is due, of those that wait for no reply."""
        return self._due[0][0] if self._due else None

    def pop(self) -> Request:
        return self.trace.requests[heapq.heappop(self._due)[1]]

    def see(self, request: Request) -> int:
        """Returns the tokens that it shares with the requests seen before."""
        blocks = leading(self._seen[request.blocks])
        self._seen[request.blocks] = True
        return blocks * self.trace.block_size

    def replied(self, request: Request, now: float) -> None:
        for follower in self._followers.pop(request, ()):
            replies, due = self._waiting.pop(follower)
            pause = follower.pause if follower.previous is request else 0
            self._wait(follower, replies - 1, max(due, now + pause))

    def _wait(self, request: Request, replies: int, due: float) -> None:
        if replies:
            self._waiting[request] = replies, due
        else:
            heapq.heappush(self._due, (due, self.places[request]))
