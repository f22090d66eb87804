"""What a reply, streamed or whole, says about its request, in any of the four APIs."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from .prompts import leaves

# Only these are written: some servers put the matched stop string in the same place.
STOPS = {
    **dict.fromkeys(("end_turn", "stop", "stop_sequence", "completed"), "end_turn"),
    **dict.fromkeys(("tool_use", "tool_calls", "function_call"), "tool_use"),
    **dict.fromkeys(("max_tokens", "length", "incomplete"), "max_tokens"),
}
OUTPUT = "text", "content", "thinking", "reasoning", "reasoning_content", "partial_json"
TASK_BYTES = 16  # a shorter argument of a tool call is not taken for a subagent's task


class Reply:
    def __init__(self, chunks: Iterable[tuple[float, bytes]], streamed: bool) -> None:
        self.id: str | None = None
        self.stop = ""  # stays empty if the reply was cut short
        self.first_token: float | None = None
        self.output_bytes = 0
        self._usage: dict[str, Any] = {}
        self._arguments: dict[object, list[str]] = defaultdict(list)  # of each tool call, as JSON
        if streamed:
            for time, event in _events(chunks):
                self._read(event)
                if self.first_token is None and self.output_bytes:
                    self.first_token = time
        else:
            self._read(msgspec.json.decode(b"".join(chunk for _, chunk in chunks)))
        if self.stop == "end_turn" and self._arguments:
            self.stop = "tool_use"

    @property
    def input_tokens(self) -> int | None:
        """Anthropic's `input_tokens` leaves out what its cache read and wrote."""
        parts = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
        total = self._usage.get("prompt_tokens") or sum(self._usage.get(p, 0) for p in parts)
        return int(total) or None

    @property
    def cached_tokens(self) -> int | None:
        usage = self._usage
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        count = usage.get("cache_read_input_tokens", details.get("cached_tokens"))
        return None if count is None else int(count)

    @property
    def output_tokens(self) -> int | None:
        count = self._usage.get("completion_tokens", self._usage.get("output_tokens"))
        return None if count is None else int(count)

    def tasks(self) -> Iterator[int]:
        """Hashes of the tool calls' strings. A subagent opens with one of them."""
        for parts in self._arguments.values():
            with contextlib.suppress(msgspec.DecodeError):
                strings = leaves(msgspec.json.decode("".join(parts)))
                yield from (hash(text.strip()) for text in strings if len(text) >= TASK_BYTES)

    def _read(self, event: dict[str, Any]) -> None:
        kind = event.get("type")
        whole = event["message"] if kind == "message_start" else event.get("response") or event
        self.id = self.id or whole.get("id")
        usage = {name: n for name, n in (whole.get("usage") or {}).items() if n is not None}
        if kind == "message_start":
            usage.pop("output_tokens", None)  # only a placeholder
        elif any(usage.get("server_tool_use", {}).values()) and self.input_tokens:
            usage = {"output_tokens": usage["output_tokens"]}  # the input sums the server's turns
        self._usage |= usage
        self._stop(whole.get("stop_reason") or whole.get("status"))

        delta = event.get("delta")
        if isinstance(delta, str):  # Responses
            self.output_bytes += len(delta.encode())
        elif delta:  # Messages
            self._output(delta)
            self._stop(delta.get("stop_reason"))
            if "partial_json" in delta:
                self._arguments[event.get("index")].append(delta["partial_json"])
        for index, item in enumerate(whole.get("content") or whole.get("output") or ()):
            self._output(item)
            if item.get("type") == "tool_use":
                self._arguments[index] = [msgspec.json.encode(item.get("input")).decode()]
            elif item.get("type") in ("function_call", "custom_tool_call"):
                self._arguments[index] = [item.get("arguments") or ""]
        for choice in event.get("choices") or ():  # Chat and Completions
            message = choice.get("delta") or choice.get("message") or choice
            self._output(message)
            self._stop(choice.get("finish_reason"))
            for index, call in enumerate(message.get("tool_calls") or ()):
                part = (call.get("function") or {}).get("arguments") or ""
                self._arguments[choice.get("index"), call.get("index", index)].append(part)
                self.output_bytes += len(part.encode())

    def _output(self, part: dict[str, Any]) -> None:
        self.output_bytes += sum(len(leaf) for name in OUTPUT for leaf in leaves(part.get(name)))

    def _stop(self, reason: object) -> None:
        self.stop = STOPS.get(str(reason), self.stop)


def _events(chunks: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, dict[str, Any]]]:
    """Server-sent events, each with the time at which it was whole. These APIs send one a line."""
    line = bytearray()
    for time, chunk in chunks:
        for part in chunk.splitlines(keepends=True):
            line += part
            if part.endswith((b"\n", b"\r")):
                if line.startswith(b"data:"):
                    with contextlib.suppress(msgspec.DecodeError):  # such as [DONE]
                        yield time, msgspec.json.decode(line[5:], type=dict)
                line.clear()
