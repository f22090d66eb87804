"""Copies of the traffic, read on a thread of their own, so that no failure or delay reaches it."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import compression_utils as codecs

from . import prompts
from .replies import Reply
from .sessions import Sessions

log = logging.getLogger("kvstore")

MAX_BODY = 64 * 2**20  # of a request or a reply, also once unzipped
MAX_HELD = 512 * 2**20  # of all bodies that are under way or wait to be read
CHUNK_BYTES = 128  # the memory that a chunk takes beside its data
DECODERS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: codecs.ZLibDecompressor("gzip"),
    "deflate": codecs.ZLibDecompressor,
    "br": codecs.BrotliDecompressor,
    "zstd": codecs.ZSTDDecompressor,
}


class Skipped(Exception):
    """Why a call is not recorded, in words that hold nothing of the traffic."""


class Body:
    """The chunks of a request or reply, and when each came."""

    def __init__(self, recorder: "Recorder", headers: Mapping[str, str], keep: bool) -> None:
        self._recorder, self._keep, self._size = recorder, keep, 0
        self._chunks: list[tuple[float, bytes]] = []
        self.headers, self.start = headers, time.monotonic()
        self.end = self.start

    def add(self, chunk: bytes) -> None:
        self.end = time.monotonic()
        if self._keep:
            self._chunks.append((self.end, chunk))
            self._size += len(chunk) + CHUNK_BYTES
            self._recorder.held += len(chunk) + CHUNK_BYTES
            if self._size > MAX_BODY or self._recorder.held > MAX_HELD:
                self.drop()

    def drop(self) -> None:
        self._recorder.held -= self._size
        self._keep, self._size, self._chunks = False, 0, []

    def decoded(self) -> Iterator[tuple[float, bytes]]:
        if not self._keep:
            raise Skipped("a body is over 64 MiB, or those under way are over 512 MiB")
        coding, left = self.headers.get("Content-Encoding", "identity").lower(), MAX_BODY
        if coding == "identity":
            yield from self._chunks
            return
        if coding not in DECODERS:
            raise Skipped(f"its Content-Encoding is none of {', '.join(DECODERS)}")
        decoder = DECODERS[coding]()
        for at, chunk in self._chunks:
            data = decoder.decompress_sync(chunk, left + 1)
            if (left := left - len(data)) < 0:
                raise Skipped("a body is over 64 MiB once unzipped")
            yield at, data


class Recorder:
    def __init__(self, folder: Path) -> None:
        self.sessions, self.held, self.skipped = Sessions(folder), 0, 0
        self._thread = ThreadPoolExecutor(1)
        self._said: set[str] = set()

    def submit(self, request: Body, reply: Body) -> None:
        def release(_: object) -> None:
            request.drop()
            reply.drop()

        loop = asyncio.get_running_loop()
        loop.run_in_executor(self._thread, self._record, request, reply).add_done_callback(release)

    def close(self) -> None:
        self._thread.shutdown()
        while self.sessions:
            try:
                self.sessions.close_oldest()
            except (OSError, ValueError) as error:
                self._say(f"a session stays a .jsonl journal, which replays too: {error}")

    def _record(self, request: Body, response: Body) -> None:
        before = self.sessions.calls
        try:
            body = msgspec.json.decode(b"".join(chunk for _, chunk in request.decoded()))
            kind = response.headers.get("Content-Type", "").lower()
            streamed = "event-stream" in kind or ("json" not in kind and bool(body.get("stream")))
            reply = Reply(response.decoded(), streamed)
            if not (reply.input_tokens or reply.output_bytes or reply.stop):
                raise Skipped("its reply has neither output nor `usage`")
            prompt = prompts.parse(body, request.headers)
            self.sessions.add(prompt, reply, request.start, response.end, streamed)
            if reply.input_tokens is None and reply.stop:
                self._say(
                    "a reply has no `usage`, so its tokens are estimated from bytes. "
                    'For exact counts, have the client send stream_options={"include_usage": true}'
                )
        except Exception as error:
            self.skipped += self.sessions.calls == before
            safe = isinstance(error, Skipped | OSError)  # any other message may quote the traffic
            cause = error if safe else f"it could not be read ({type(error).__name__})"
            self._say(f"a call passed, but recording it failed: {cause}")

    def _say(self, message: str) -> None:
        if message not in self._said and len(self._said) < 100:
            self._said.add(message)
            log.warning("%s", message)
