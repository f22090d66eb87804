"""A request's body as the prompt that the model sees, in any of the four APIs."""

import hashlib
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

PATHS = "/messages", "/completions", "/responses"
SESSION_HEADERS = "x-session-id", "x-claude-code-session-id", "session-id", "session_id"
AGENT_HEADERS = "x-agent-id", "x-claude-code-agent-id"
TEXTS = "text", "input_text", "output_text"
BLOBS = "data", "file_data", "signature", "encrypted_content"
BLOB_BYTES = 6000  # an image costs about as many tokens as this much text, whatever its size
BILLING = "x-anthropic-billing-header"  # differs in every request, and servers drop it


@dataclass
class Prompt:
    model: str
    head: list[bytes]  # tools and system prompt
    messages: list[bytes]
    opening: int  # how many messages come before the model's first
    texts: set[int]  # hashes of the strings in those
    session: str | None
    agent: str | None
    follows: str | None  # the stored reply or conversation that the server puts in front
    conversation: str | None


def parse(body: dict[str, Any], headers: Mapping[str, str]) -> Prompt:
    items = body.get("messages") or body.get("input") or []
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    system = list(takewhile(lambda item: item.get("role") in ("system", "developer"), items))
    head = [body.get(name) for name in ("tools", "functions", "system", "instructions")]
    items = items[len(system) :] or [body.get("prompt")]
    opening = list(takewhile(lambda item: _get(item, "role", "user") == "user", items))
    user = str(_get(body.get("metadata"), "user_id", ""))  # Claude Code puts its session here too
    conversation = _get(body.get("conversation"), "id", body.get("conversation"))
    return Prompt(
        model=str(body.get("model", "")),
        head=[b"\0".join(leaves(part)) for part in head + system],
        messages=[b"\0".join(leaves(item)) for item in items],
        opening=len(opening),
        texts={hash(leaf.strip()) for leaf in leaves(opening)},
        session=_first(headers, SESSION_HEADERS) or (user if "session" in user else None),
        agent=_first(headers, AGENT_HEADERS),
        follows=body.get("previous_response_id") or conversation,
        conversation=conversation,
    )


def leaves(value: Any, key: str = "") -> Iterator[bytes]:
    """The same for all spellings of one prompt. Clients move `cache_control` every turn, and turn
    a string into a list of one text block to carry it."""
    if isinstance(value, str):
        data = value.encode()
        if len(data) > BLOB_BYTES and (key in BLOBS or value.startswith("data:")):
            yield hashlib.shake_128(data).digest(BLOB_BYTES)
        elif not value.startswith(BILLING):
            yield data
    elif isinstance(value, dict):
        if value.get("type") in TEXTS and "text" in value:
            yield from leaves(value["text"])
            return
        for name in sorted(value, key=lambda name: (name != "role", name)):
            if name != "cache_control" and value[name] not in (None, []):
                yield name.encode()
                yield from leaves(value[name], name)
    elif isinstance(value, list):
        if value and set(map(type, value)) == {int} and 0 <= min(value) <= max(value) < 2**32:
            yield array("I", value).tobytes()  # token ids, at the four bytes that text takes
        else:
            for item in value:
                yield from leaves(item)
    elif value is not None:
        yield str(value).encode()


def _get(value: Any, name: str, default: Any) -> Any:
    return value.get(name) if isinstance(value, dict) else default


def _first(headers: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    return next(filter(None, map(headers.get, names)), None)
