"""A trace as a graph of requests, and its totals."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True, eq=False)
class Request:
    start: float  # seconds, as recorded
    duration: float
    input_tokens: int
    output_tokens: int
    blocks: NDArray[np.int32]  # an id for each full block of the prompt, dense within the trace
    previous: "Request | None" = None  # whose reply it follows, after the recorded pause
    joins: "list[Request]" = field(default_factory=list)  # subagents' last requests to wait for
    agent: int = 0  # 0 is the main agent
    stop: str = ""  # why the reply ended: "tool_use", "end_turn", or empty if unknown

    @property
    def pause(self) -> float:
        before = self.previous
        return max(0.0, self.start - before.start - before.duration) if before else 0.0


@dataclass(slots=True, eq=False, weakref_slot=True)
class Trace:
    """One agent session or, if `timed`, a server's arrivals. Each request is listed after those
    that it waits for."""

    name: str
    block_size: int
    requests: list[Request]
    timed: bool = False

    @property
    def block_count(self) -> int:
        return 1 + max(int(request.blocks.max(initial=-1)) for request in self.requests)

    def ideal_hit_tokens(self) -> int:
        """What an empty, endless cache would hit, with the requests in start order."""
        seen, hits = np.zeros(self.block_count, bool), 0
        for request in sorted(self.requests, key=lambda request: request.start):
            hits += leading(seen[request.blocks])
            seen[request.blocks] = True
        return hits * self.block_size


def leading(flags: NDArray[np.bool_]) -> int:
    """How many are true before the first that is false."""
    return len(flags) if flags.all() else int(flags.argmin())


def percentiles(values: Iterable[float]) -> dict[str, float | None]:
    known = list(values)
    return {f"p{q}": float(np.percentile(known, q)) if known else None for q in (50, 90, 99)}


def summarize(traces: Iterable[Trace]) -> dict[str, Any]:
    """The result of `kvstore traces`. It keeps one trace in memory at a time."""
    files = {}
    samples: dict[str, list[float]] = {
        name: [] for name in ("input_tokens", "output_tokens", "pause_s", "requests_per_trace")
    }
    for trace in traces:
        inputs = [request.input_tokens for request in trace.requests]
        outputs = [request.output_tokens for request in trace.requests]
        files[trace.name] = {
            "requests": len(inputs),
            "input_tokens": sum(inputs),
            "output_tokens": sum(outputs),
            "ideal_hit_tokens": trace.ideal_hit_tokens(),
            "subagents": len({request.agent for request in trace.requests} - {0}),
        }
        samples["input_tokens"] += inputs
        samples["output_tokens"] += outputs
        samples["pause_s"] += [request.pause for request in trace.requests if request.previous]
        samples["requests_per_trace"].append(len(inputs))
    totals = {name: sum(f[name] for f in files.values()) for name in next(iter(files.values()))}
    distributions = {name: percentiles(values) for name, values in samples.items()}
    return {"traces": len(files), **totals, "distributions": distributions, "files": files}
