"""The WEKA and Mooncake formats, turned into request graphs."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from .traces import Request, Trace

MOONCAKE_BLOCK = 512
MAX_TOKENS = 2**24
STOPS = "tool_use", "end_turn"

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Time = Annotated[float, Meta(ge=0, le=1e15)]


class WekaEntry(Struct):
    """A model call, or a subagent's marker with that subagent's calls."""

    t: Time
    type: str = "n"
    input_tokens: Tokens | None = field(name="in", default=None)
    output_tokens: Tokens | None = field(name="out", default=None)
    hash_ids: list[int] | None = None
    api_time: Time | None = None
    stop: str | None = None
    status: str | None = None
    duration_ms: Time | None = None
    requests: "list[WekaEntry] | None" = None

    def __post_init__(self) -> None:
        if self.type != "subagent":
            if None in (self.input_tokens, self.output_tokens, self.hash_ids):
                raise ValueError("a request needs `in`, `out` and `hash_ids`")
        elif self.requests is None or any(r.type == "subagent" for r in self.requests):
            raise ValueError("a subagent needs `requests`, with no subagent among them")


class WekaFile(Struct):
    requests: msgspec.Raw  # decoded a session at a time
    block_size: Annotated[int, Meta(gt=0, le=MAX_TOKENS)] = 64


class MooncakeLine(Struct):
    timestamp: Time
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int]


def weka(name: str, data: bytes) -> Trace:
    return _session(name, msgspec.json.decode(data, type=WekaFile, strict=False))


def weka_sessions(name: str, data: bytes) -> Iterator[Trace]:
    """One session, or several: one after another, or in an array."""
    decoder = msgspec.json.Decoder(WekaFile | list[WekaFile], strict=False)
    found = decoder.decode_lines(data)
    files = [file for each in found for file in (each if isinstance(each, list) else [each])]
    if len(files) == 1:
        yield _session(name, files.pop())
    for number, file in enumerate(files, 1):
        try:
            yield _session(f"{name}#{number}", file)
        except ValueError as error:
            raise ValueError(f"session {number}: {error}") from None


def _session(name: str, file: WekaFile) -> Trace:
    try:
        entries = msgspec.json.decode(file.requests, type=list[WekaEntry], strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$", "`$.requests")) from None
    requests: list[Request] = []
    main: list[Request] = []
    ends: list[tuple[int, float, Request]] = []  # of each subagent, after how many main requests

    def add(entry: WekaEntry, shift: float, previous: Request | None, agent: int) -> Request:
        blocks = _full_blocks(
            entry.hash_ids or [], entry.input_tokens or 0, file.block_size, entry.t
        )
        sizes = entry.input_tokens or 0, entry.output_tokens or 0
        times = entry.t + shift, entry.api_time or 0
        stop = entry.stop if entry.stop in STOPS else ""
        requests.append(Request(*times, *sizes, blocks, previous, [], agent, stop))
        return requests[-1]

    for entry in entries:
        previous = main[-1] if main else None
        if entry.type != "subagent":
            main.append(add(entry, 0, previous, 0))
        elif entry.requests:
            # A finished subagent's marker stands at its end. Its calls may count from its start.
            timed = entry.duration_ms is not None and entry.status != "async_launched"
            start = entry.t - (entry.duration_ms or 0) / 1000 if timed else entry.t
            relative = entry.requests[0].t < entry.t
            finish = 0.0
            for call in entry.requests:
                previous = add(call, start if relative else 0, previous, len(ends) + 1)
                finish = max(finish, previous.start + previous.duration)
            ends.append((len(main), entry.t if timed and relative else finish, requests[-1]))
    starts = list(accumulate((request.start for request in main), max))
    for later, end, last_call in ends:
        if (joiner := bisect_left(starts, end, lo=later)) < len(main):
            main[joiner].joins.append(last_call)
    return _trace(name, file.block_size, requests, timed=False)


def mooncake(name: str, data: bytes) -> Trace:
    """A request a line, or an array of them."""
    if re.match(rb"\s*\[", data):
        calls = msgspec.json.decode(data, type=list[MooncakeLine], strict=False)
        return _trace(name, MOONCAKE_BLOCK, [_arrival(call) for call in calls], timed=True)
    requests, decoder = [], msgspec.json.Decoder(MooncakeLine, strict=False)
    for line in re.finditer(rb"\S[^\r\n]*", data):
        try:
            requests.append(_arrival(decoder.decode(line[0])))
        except ValueError as error:
            raise ValueError(f"line {line_at(data, line.start())}: {error}") from None
    return _trace(name, MOONCAKE_BLOCK, requests, timed=True)


def line_at(data: bytes, offset: int) -> int:
    return 1 + max(data.count(b"\n", 0, offset), data.count(b"\r", 0, offset))


def _arrival(call: MooncakeLine) -> Request:
    blocks = _full_blocks(call.hash_ids, call.input_length, MOONCAKE_BLOCK, call.timestamp)
    return Request(call.timestamp / 1000, 0, call.input_length, call.output_length, blocks)


def _full_blocks(ids: list[int], tokens: int, block_size: int, time: float) -> np.ndarray:
    if not tokens // block_size <= len(ids) <= -(-tokens // block_size):
        raise ValueError(
            f"the request at time {time:g} has {len(ids)} hash_ids for {tokens} tokens, "
            f"but a block has {block_size} tokens"
        )
    full = ids[: tokens // block_size]
    try:
        return np.array(full, np.int64)
    except OverflowError:  # ids that are hashes: 64 bits of them are plenty
        return np.array([i % 2**64 for i in full], np.uint64).view(np.int64)


def _trace(name: str, block_size: int, requests: list[Request], timed: bool) -> Trace:
    if not requests:
        raise ValueError("it has no requests")
    ids = np.unique(np.concatenate([request.blocks for request in requests]))
    for request in requests:
        request.blocks = np.searchsorted(ids, request.blocks).astype(np.int32)
    if not _chained(requests, len(ids)):  # ids of contents: a block hits only after its prefix
        prefixes: dict[tuple[int, int], int] = {}
        for request in requests:
            last = -1
            for at, block in enumerate(request.blocks.tolist()):
                last = request.blocks[at] = prefixes.setdefault((last, block), len(prefixes))
    return Trace(name, block_size, requests, timed)


def _chained(requests: list[Request], count: int) -> bool:
    """Whether each id always follows the same one."""
    parents = np.empty(count, np.int32)
    chains = [request.blocks for request in requests if len(request.blocks)]
    for blocks in chains:
        parents[blocks[0]], parents[blocks[1:]] = -1, blocks[:-1]
    return all(parents[b[0]] == -1 and (parents[b[1:]] == b[:-1]).all() for b in chains)
