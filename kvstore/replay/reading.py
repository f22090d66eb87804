"""Finding trace files and reading them."""

import gzip
import json
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from ..errors import BadInput
from ..record import journal
from ..text import printable
from . import formats
from .traces import Trace

log = logging.getLogger("kvstore")

MAX_BYTES = 2**29  # of one file, zipped or unzipped
MAX_DEPTH = 64
CHUNK = 2**20
TRACE_NAME = re.compile(r"[^.].*\.(json|jsonl|ndjson)(\.gz)?", re.IGNORECASE | re.DOTALL)
WEKA = re.compile(rb'"requests"\s*+:\s*+\[')
MOONCAKE = re.compile(rb'"input_length"\s*+:')
PLAIN = bytes(set(range(256)) - set(b'"[]{}'))
STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def find(paths: Iterable[Path]) -> dict[Path, bool]:
    """Each file once, and whether it was named itself and not found in a folder."""
    files: dict[str, tuple[Path, bool]] = {}
    for path in map(Path.absolute, paths):
        if not path.is_dir():
            files[os.path.realpath(path)] = path, True
            continue
        for file in sorted(_walk(path)):
            if file.suffix.lower() == ".gz" and file.with_suffix("").is_file():
                log.warning("skipped %s: it lies there unzipped too", printable(file))
            elif file.is_file():
                files.setdefault(os.path.realpath(file), (file, False))
    return dict(files.values())


def _walk(path: Path) -> Iterator[Path]:
    """Hidden folders hold editors' copies and the like."""

    def refuse(error: OSError) -> None:
        raise BadInput(printable(error))

    for folder, folders, names in os.walk(path, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(folder, name) for name in names if TRACE_NAME.fullmatch(name))


def read(files: Iterable[tuple[Path, bool]]) -> Iterator[Trace]:
    """A trace is named after its file, or its whole path if that name is taken."""
    names: set[str] = set()
    for path, named in files:
        name = printable(path if printable(path.name) in names else path.name)
        try:
            for trace in _parse(name, _bytes(path), named):
                names.add(name)
                yield trace
        except (OSError, ValueError) as error:
            raise BadInput(printable(f"{path}: {error}")) from None
        if name not in names:
            log.warning("skipped %s: it is JSON, but not a trace", printable(path))
    if not names:
        raise BadInput("found no traces: they are .json or .jsonl files, plain or .gz")


def _bytes(path: Path) -> bytes:
    data, size = bytearray(), path.stat().st_size
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            while max(size, len(data)) <= MAX_BYTES and (chunk := stream.read1(CHUNK)):
                data += chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            place = f"after {len(data):,} unzipped bytes"
            raise ValueError(f"the gzip data is cut short or damaged {place}: {error}") from None
    if max(size, len(data)) > MAX_BYTES:
        raise ValueError(f"it holds more than {MAX_BYTES >> 20} MiB of text; split it")
    # Only numbers and ASCII words are read, so a note in another encoding does no harm.
    text = data.decode(json.detect_encoding(data), "replace")
    del data
    return text.replace("\ufeff", "").encode()  # files joined by `cat` have a mark each


def _parse(name: str, data: bytes, named: bool) -> Iterator[Trace]:
    """Nothing for other JSON that was only found in a folder."""
    if not data or data.isspace():
        raise ValueError("it is empty")
    _check_depth(data)
    try:
        if not named and b'"hash_ids"' not in data:
            msgspec.json.Decoder(_Other).decode_lines(data)  # a damaged file is never passed over
        elif journal.START.match(data):
            yield formats.weka(name, journal.as_weka(name, data))
        elif MOONCAKE.search(data) and not WEKA.search(data):
            yield formats.mooncake(name, data)
        else:
            yield from formats.weka_sessions(name, data)
    except msgspec.ValidationError as error:
        if named or b'"hash_ids"' in data:
            raise ValueError(f"it is neither a WEKA nor a Mooncake trace: {error}") from None
    except msgspec.DecodeError as error:
        byte = re.search(r"\(byte (\d+)\)", str(error))
        line = formats.line_at(data, int(byte[1]) if byte else len(data.rstrip()))
        cut = f"it is cut short at line {line}, after {len(data):,} bytes"
        raise ValueError(f"line {line}: {error}" if byte else cut) from None


class _Other(msgspec.Struct, gc=False):
    """Any object, of which nothing is kept."""


def _check_depth(data: bytes) -> None:
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, PLAIN)
    depth = quotes = 0
    for at in range(0, len(marks), CHUNK):
        part = np.frombuffer(marks[at : at + CHUNK], np.uint8)
        quoted = (quotes + np.cumsum(part == ord('"'))) % 2
        depths = depth + np.cumsum(STEPS[part] * (1 - quoted))
        if depths.max() > MAX_DEPTH:
            raise ValueError(f"its arrays and objects nest more than {MAX_DEPTH} deep")
        depth, quotes = depths[-1], quoted[-1]
