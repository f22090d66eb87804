"""Finding trace files and reading them."""

import gzip
import json
import logging
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from ..errors import BadInput
from . import formats
from .traces import Trace

log = logging.getLogger("kvstore")

MAX_BYTES = 2**30  # of one file, unzipped
TRACE_NAME = re.compile(r"[^.].*\.(json|jsonl|ndjson)(\.gz)?", re.IGNORECASE)
MARK = re.compile(rb'"(requests|input_length)"\s*:')  # the first of these tells the format


def find(paths: Iterable[Path]) -> dict[Path, bool]:
    """Each file once, and whether it was named itself and not found in a folder."""
    files: dict[Path, bool] = {}
    for path in paths:
        if not path.is_dir():
            files[path.absolute()] = True
            continue
        for file in sorted(path.absolute().rglob("*")):
            if TRACE_NAME.fullmatch(file.name) and file.is_file():
                files.setdefault(file, False)
    return files


def read(files: Iterable[tuple[Path, bool]]) -> Iterator[Trace]:
    """A trace is named after its file, or its whole path if that name is taken."""
    names: set[str] = set()
    for path, named in files:
        name = str(path) if path.name in names else path.name
        name = name.encode(errors="replace").decode()
        try:
            trace = _parse(name, _bytes(path), named)
        except (OSError, ValueError, RecursionError) as error:
            raise BadInput(f"{path}: {error}") from None
        if trace:
            names.add(name)
            yield trace
        else:
            log.warning("skipped %s: it is JSON, but not a trace", path)
    if not names:
        raise BadInput("found no traces: they are .json or .jsonl files, plain or .gz")


def _bytes(path: Path) -> bytes:
    data = bytearray()
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            while len(data) <= MAX_BYTES and (chunk := stream.read1(2**20)):
                data += chunk
        except (EOFError, zlib.error) as error:
            place = f"after {len(data):,} unzipped bytes"
            raise ValueError(f"the gzip data is cut short or damaged {place}: {error}") from None
    if len(data) > MAX_BYTES:
        raise ValueError("it holds more than 1 GiB of text; split it")
    return data.decode(json.detect_encoding(data)).encode()


def _parse(name: str, data: bytes, named: bool) -> Trace | None:
    """None for other JSON that was only found in a folder."""
    if not data or data.isspace():
        raise ValueError("it is empty")
    mark = MARK.search(data)
    if mark and mark[1] == b"input_length":
        return formats.mooncake(name, data)
    try:
        return formats.weka(name, data)
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            line = data.rstrip().count(b"\n") + 1
            raise ValueError(f"it is cut short at line {line}, after {len(data):,} bytes") from None
        if named or b'"hash_ids"' in data:
            raise
    msgspec.json.Decoder(msgspec.Raw).decode_lines(data)  # a damaged file is never passed over
    return None
