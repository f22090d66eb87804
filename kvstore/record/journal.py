"""A session on disk: a line for each call while it is open, and a WEKA file once it ends."""

import os
import re
import secrets
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

BLOCK = 64
START = re.compile(rb'\s*+{\s*+"journal"\s*+:')

Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]


class Call(Struct, omit_defaults=True):
    """All that reaches the disk."""

    t: Seconds
    type: str
    model: str
    input_tokens: int = field(name="in")
    output_tokens: int = field(name="out")
    hash_ids: list[int]
    stop: str
    api_time: Seconds
    ttft: float | None = None
    think_time: float | None = None
    cached_tokens: int | None = None
    estimated: bool = False


class Line(Struct):
    journal: Literal[1]  # the format's version
    thread: int
    subagent: bool  # known to be one
    call: Call


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl"
        self.size = 0

    def append(self, line: Line) -> None:
        data = msgspec.json.encode(line) + b"\n"
        try:
            with open(self._path, "ab", opener=_private) as file:
                file.write(data)
        except OSError:  # leave no part of a line for the next to follow
            os.truncate(self._path, self.size) if self.size else self._path.unlink(missing_ok=True)
            raise
        self.size += len(data)

    def finish(self) -> None:
        """At every moment exactly one visible file holds the session."""
        if not self.size:
            return
        draft = self._path.with_name(f".{self._path.name}")
        try:
            with open(draft, "wb", opener=_private) as file:
                file.write(as_weka(self._path.stem, self._path.read_bytes()))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path).replace(self._path.with_suffix(".json"))
        finally:
            draft.unlink(missing_ok=True)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def as_weka(name: str, journal: bytes) -> bytes:
    threads: dict[tuple[bool, int], list[Call]] = defaultdict(list)
    lines = list(_lines(journal))
    origin = min((line.call.t for line in lines), default=0)
    for line in sorted(lines, key=lambda line: line.call.t):
        line.call.t = round(line.call.t - origin, 3)
        threads[line.subagent, line.thread].append(line.call)

    # The main agent is the longest-lived thread, and those before and after it: a compacted
    # context starts a new thread. Whatever runs beside it is a subagent.
    main: list[Call] = []
    others: list[list[Call]] = []
    spans: list[float] = []  # the main threads' starts and ends
    for (subagent, _), calls in sorted(
        threads.items(), key=lambda item: (item[0][0], item[1][0].t - _end(item[1]))
    ):
        at = bisect_right(spans, calls[0].t)
        beside = at % 2 or (at < len(spans) and spans[at] < _end(calls))
        if main and (subagent or beside):
            others.append(calls)
        else:
            main += calls
            spans[at:at] = calls[0].t, _end(calls)
    main.sort(key=lambda call: call.t)
    for calls in main, *others:
        for before, call in pairwise(calls):
            call.think_time = round(max(0.0, call.t - _end([before])), 3)

    starts = [call.t for call in main]
    entries: list[tuple[float, int, Any]] = [(call.t, 1, call) for call in main]
    for number, calls in enumerate(sorted(others, key=lambda calls: calls[0].t), 1):
        marker = _marker(number, calls, starts)
        entries.append((marker["t"], 0 if marker["duration_ms"] else 2, marker))
    file = {"id": name, "models": _models(main), "block_size": BLOCK, "hash_id_scope": "local"}
    requests = [entry for *_, entry in sorted(entries, key=lambda entry: entry[:2])]
    return msgspec.json.encode({**file, "requests": requests}) + b"\n"


def _lines(journal: bytes) -> Iterator[Line]:
    lines = journal.splitlines(keepends=True)
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield msgspec.json.decode(line, type=Line)
        except msgspec.DecodeError as error:
            if line.endswith(b"\n"):  # else it is being written, or a kill cut it short
                raise ValueError(f"line {number}: {error}") from None


def _marker(number: int, calls: list[Call], starts: list[float]) -> dict[str, Any]:
    """A marker follows the main request that started it. It stands at the subagent's end, or at
    its start if the main agent went on meanwhile."""
    first, span = calls[0].t, _end(calls) - calls[0].t
    for call in calls:
        call.t = round(call.t - first, 3)
    start = max(first, starts[0])
    end, later = round(start + span, 3), bisect_right(starts, start)
    awaited = end > start and (later == len(starts) or starts[later] >= end)
    return {
        "t": end if awaited else start,
        "type": "subagent",
        "agent_id": f"agent_{number}",
        "subagent_type": "recorded",
        "status": "completed" if awaited else "async_launched",
        "duration_ms": round(span * 1000) if awaited else None,
        "models": _models(calls),
        "requests": calls,
    }


def _end(calls: list[Call]) -> float:
    return round(max(call.t + call.api_time for call in calls), 3)


def _models(calls: list[Call]) -> list[str]:
    return sorted({call.model for call in calls})
