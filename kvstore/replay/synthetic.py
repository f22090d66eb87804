"""A seeded workload in the shape of coding agents' traffic, for when there are no traces."""

from collections.abc import Iterator

import numpy as np

from .traces import Request, Trace

SESSIONS, BLOCK = 256, 64
MAX_CONTEXT = 600_000  # past this, an agent compacts its context
SHARED_BLOCKS = 12_000 // BLOCK  # tools and system prompt, which subagents share


def generate(seed: int) -> Iterator[Trace]:
    random = np.random.default_rng(seed)
    return (_Session(random).trace(f"generated-{i}") for i in range(SESSIONS))


class _Session:
    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        self._requests: list[Request] = []
        self._blocks = SHARED_BLOCKS  # ids given out

    def _around(self, median: float, spread: float) -> float:
        return float(median * self._random.lognormal(0, spread))

    def trace(self, name: str) -> Trace:
        last, agents = None, 0
        joins: list[Request] = []
        for _ in range(max(2, round(self._around(39, 0.5)))):
            tokens = self._grown(last) if last else self._around(108_000, 0.4)
            kept = len(last.blocks) if last else 0
            if tokens > MAX_CONTEXT:
                tokens, kept = self._around(50_000, 0.3), 0
            elif self._random.random() < 0.027:  # the agent edits its history
                kept = int(kept * self._random.random())
            last = self._add(last, tokens, kept, 0, joins)
            joins = []
            if self._random.random() < 0.012:
                joins = [
                    self._subagent(last, agents := agents + 1)
                    for _ in range(self._random.integers(1, 4))
                ]
        return Trace(name, BLOCK, self._requests)

    def _subagent(self, parent: Request, agent: int) -> Request:
        last = self._add(parent, self._around(20_000, 0.2), 0, agent, [])
        for _ in range(round(self._around(6, 0.5))):
            last = self._add(last, self._grown(last), len(last.blocks), agent, [])
        return last

    def _grown(self, last: Request) -> float:
        return last.input_tokens + last.output_tokens + self._around(600, 1.2)

    def _add(
        self, previous: Request | None, tokens: float, kept: int, agent: int, joins: list[Request]
    ) -> Request:
        """A request that keeps `kept` blocks of the previous prompt, or only the shared head."""
        head = (
            previous.blocks[:kept]
            if previous and kept
            else np.arange(SHARED_BLOCKS, dtype=np.int32)
        )
        size = max(int(tokens), len(head) * BLOCK)
        new = np.arange(size // BLOCK - len(head), dtype=np.int32) + self._blocks
        self._blocks += len(new)
        output = max(1, round(self._around(444, 0.9)))
        start = 0.0
        if previous:
            for_user = agent == 0 and self._random.random() < 0.12  # else it waits for a tool
            if previous.agent == agent:
                previous.stop = "end_turn" if for_user else "tool_use"
            pause = self._around(210, 1.0) if for_user else self._around(9, 0.8)
            start = max(r.start + r.duration for r in (previous, *joins)) + pause
        blocks = np.concatenate([head, new])
        self._requests.append(
            Request(start, 2 + output / 60, size, output, blocks, previous, joins, agent)
        )
        return self._requests[-1]
