"""A streamed completion, read into a request's record."""

import re
from collections.abc import AsyncIterable
from typing import Any

import msgspec
from msgspec import Struct

from .clock import now
from .results import SOURCES, Amount, Count, Record

MAX_EVENT = 2**24  # bytes
OVERFLOW = re.compile(
    r"context.(length|window|size)|max(imum)?.(model|allowed).len|too long|longer than", re.I
)


class Failure(Exception):
    """Its arguments are one of FAILURES, and what happened."""


class _Choice(Struct):
    finish_reason: str | None = None


class _Cached(Struct):
    cached_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _Cached | None = None


class _Tiers(Struct):
    device: Count = 0
    host: Count = 0
    storage: Count | None = None


class _SGLang(Struct):
    cached_tokens_details: _Tiers | None = None


class _Connector(Struct):
    kvstore_tokens_from: dict[str, Count] | None = None


class _Times(Struct):
    queue_time_ms: Amount | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    sglext: _SGLang | None = None
    kv_transfer_params: _Connector | None = None
    metrics: _Times | None = None  # vLLM's, with --enable-per-request-metrics
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


def refusal(status: int, text: str) -> Failure:
    if status == 413 or (status in (400, 422) and OVERFLOW.search(text)):
        kind = "context_overflow"
    elif status in (408, 504):
        kind = "timeout"
    else:
        kind = "refused" if status < 500 or status == 503 else "server_error"
    return Failure(kind, f"HTTP {status}: {text}")


class Reply:
    def __init__(self, record: Record, asked: int, sglang: bool) -> None:
        self._record, self._asked, self._sent = record, asked, now()
        self._first = self._last = 0.0
        self._parts, self._ended, self._usage = 0, False, _Usage()
        self._queue_s: float | None = None
        # SGLang says nothing of a miss.
        self._tiers: dict[str, int] | None = {"hbm": 0, "dram": 0} if sglang else None

    async def read(self, chunks: AsyncIterable[bytes]) -> None:
        rest = b""
        async for chunk in chunks:
            *lines, rest = (rest + chunk).split(b"\n")
            arrived = now()
            for line in lines:
                self._take(line, arrived)
            if len(rest) > MAX_EVENT:
                raise Failure("wrong_data", "an event of the stream is longer than 16 MiB")
        self._take(rest, now())
        self._finish()

    def _take(self, line: bytes, arrived: float) -> None:
        if not line.startswith(b"data:") or not (data := line[5:].strip()):
            return
        if data == b"[DONE]":
            self._ended = True
            return
        try:
            event = _decode(data)
        except (ValueError, RecursionError) as error:
            raise Failure("wrong_data", f"the stream is not of completions: {error}") from None
        if event.error:
            code = event.error.get("code") if isinstance(event.error, dict) else None
            raise refusal(code if isinstance(code, int) else 500, str(event.error))
        if event.choices:
            self._first, self._last, self._parts = self._first or arrived, arrived, self._parts + 1
            if (reason := event.choices[0].finish_reason) in ("abort", "error"):
                raise Failure("server_error", f"the reply ended with {reason}")
            self._ended |= bool(reason)
        self._usage = event.usage or self._usage
        if event.sglext and (tiers := event.sglext.cached_tokens_details):
            self._tiers = {"hbm": tiers.device, "dram": tiers.host + (tiers.storage or 0)}
        if event.kv_transfer_params and (named := event.kv_transfer_params.kvstore_tokens_from):
            self._tiers = {name: named[name] for name in SOURCES if name in named}
            self._tiers.pop("recompute", None)
            if named.get("other"):
                self._tiers["cached"] = named["other"]
        if event.metrics and event.metrics.queue_time_ms is not None:
            self._queue_s = event.metrics.queue_time_ms / 1000

    def _finish(self) -> None:
        record, usage, tiers = self._record, self._usage, self._tiers
        if not (self._ended and self._parts):
            raise Failure("server_error", "the reply is cut short, or is not a stream")
        sent, output = record.input_tokens, usage.completion_tokens or min(self._parts, self._asked)
        details = usage.prompt_tokens_details
        told = details.cached_tokens if details else None
        if told is not None and (tiers is None or (told and not any(tiers.values()))):
            tiers = {"cached": told}
        cached = sum((tiers or {}).values())
        if usage.prompt_tokens not in (None, sent) or cached > sent or output > self._asked:
            raise Failure(
                "wrong_data",
                f"asked for {self._asked} tokens after {sent}, the server counted {output} "
                f"after {usage.prompt_tokens}, {cached} of them cached",
            )
        record.tokens_from = tiers | {"recompute": sent - cached} if tiers else {"unknown": sent}
        record.ttft_s = self._first - self._sent
        record.ended(self._last - self._sent, output)
        if self._queue_s is not None:  # a load is within one of these two
            record.queue_s, record.prefill_s = self._queue_s, max(0, record.ttft_s - self._queue_s)
