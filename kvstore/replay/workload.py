"""The traces of a replay, cut and scaled. They wait in a file until a lane plays them."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from math import ceil, gcd
from typing import IO, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ..errors import BadInput
from .traces import Request, Trace

SMALLEST_BLOCK = 16  # of a scaled trace: engines' pages are seldom smaller


class Entry(NamedTuple):
    offset: int
    timed: bool
    requests: int
    distinct_tokens: int


class Workload:
    def __init__(
        self, traces: Iterable[Trace], spool: IO[bytes], max_context: int | None, scale: float
    ) -> None:
        self._spool, digest = spool, hashlib.sha256()
        self._playing: WeakValueDictionary[Entry, Trace] = WeakValueDictionary()
        self.entries: list[Entry] = []
        self.page_size = self.longest_prompt = 0
        for trace in traces:
            facts = [
                (r.start, r.duration, r.input_tokens, r.output_tokens, r.blocks.sum())
                for r in trace.requests
            ]
            digest.update(np.array(facts, "<f8").tobytes())
            trace = _scaled(_within(trace, max_context or np.inf), scale)
            if requests := trace.requests:
                distinct = trace.block_count * trace.block_size
                self.entries.append(Entry(spool.tell(), trace.timed, len(requests), distinct))
                self.page_size = gcd(self.page_size, trace.block_size)
                self.longest_prompt = max(self.longest_prompt, *(r.input_tokens for r in requests))
                pickle.dump(trace, spool)
        if not self.entries:
            cause = f"fits --max-context {max_context:,}; raise it" if max_context else "can start"
            raise BadInput(f"no request of a main agent {cause}")
        self.digest = digest.hexdigest()[:16]

    def load(self, entry: Entry) -> Trace:
        if (trace := self._playing.get(entry)) is None:
            self._spool.seek(entry.offset)
            trace = self._playing[entry] = pickle.load(self._spool)
        return trace


def _within(trace: Trace, context: float) -> Trace:
    """Without longer requests, and subagents that nothing spawns. The rest keep their times."""
    kept: list[Request] = []
    stand_in: dict[Request | None, Request | None] = {None: None}  # itself, or its last kept parent
    joins: defaultdict[int, list[Request]] = defaultdict(list)  # for each agent's next kept request
    for request in trace.requests:
        previous = stand_in[request] = stand_in[request.previous]
        joins[request.agent] += filter(None, map(stand_in.get, request.joins))
        fits = request.input_tokens + request.output_tokens <= context
        if fits and (previous or not request.agent):
            request.previous, request.joins = previous, joins.pop(request.agent)
            stand_in[request] = request
            kept.append(request)
    return replace(trace, requests=kept)


def _scaled(trace: Trace, scale: float) -> Trace:
    """A new block takes the id of the old one in which it ends, which stands for its prefix."""
    old = trace.block_size
    size = max(min(old, SMALLEST_BLOCK), ceil(old * scale))
    for request in trace.requests:
        request.start *= scale
        request.duration *= scale
        request.input_tokens = max(1, round(request.input_tokens * scale))
        request.output_tokens = max(1, round(request.output_tokens * scale))
        if scale < 1:
            ends = np.ceil(np.arange(1, request.input_tokens // size + 1) * (size / scale / old))
            request.blocks = request.blocks[ends[ends <= len(request.blocks)].astype(int) - 1]
    return replace(trace, block_size=size)
