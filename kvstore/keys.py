"""Keys: making them from tokens, and packing them for the daemon."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from .errors import BadInput

KEY_BYTES = 32
MAX_KEYS = 2**20  # in one request


def on_host(values: Any, what: str) -> NDArray[Any]:
    """A list, an array or a tensor on any device, as an array."""
    try:
        return np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (TypeError, ValueError) as error:
        raise BadInput(f"{what} do not form an array: {error}") from None


def integers(values: Any, what: str) -> NDArray[np.int64]:
    """A copy of a flat list, array or tensor of integers."""
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    array = on_host(values, what)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise BadInput(f"{what} must be a flat list of integers, not {array.dtype}{array.shape}")
    return array.astype(np.int64)


def key_bytes(key: Any) -> bytes:
    """One key, given as bytes or as a row of an array of keys."""
    if isinstance(key, bytes | bytearray | memoryview):
        return bytes(key)
    if (row := on_host(key, "a key's bytes")).dtype != np.uint8 or row.ndim != 1:
        raise BadInput(f"keys must be a uint8 array or a list of bytes; found {key!r:.80}")
    return row.tobytes()


def page_keys(token_ids: Any, page_size: int, parent: Any = None) -> NDArray[np.uint8]:
    """The keys of the full pages of a prompt, as [pages, 32] bytes.

    A key is the SHA-256 of the key before it and the page's tokens as little-endian uint32.
    `parent` is the key before the first: it continues a chain, or salts a new one.
    """
    tokens = integers(token_ids, "token ids")
    if not isinstance(page_size, int | np.integer) or page_size < 1:
        raise BadInput(f"page_size must be a positive integer, not {page_size!r}")
    if (wrong := tokens[tokens >> 32 != 0]).size:
        raise BadInput(f"token id {wrong[0]} is not between 0 and 2**32 - 1")
    full = tokens[: len(tokens) // page_size * page_size].astype("<u4")
    key = b"" if parent is None else key_bytes(parent)
    keys = [key := sha256(key + page).digest() for page in full.view(f"V{4 * page_size}").tolist()]
    return np.frombuffer(bytearray().join(keys), np.uint8).reshape(-1, KEY_BYTES)


class Keys(msgspec.Struct, frozen=True):
    """Packed keys. Each is padded with zeros to 32 bytes, and its length tells it from others."""

    data: memoryview
    lengths: bytes

    def __post_init__(self) -> None:
        if len(self) > MAX_KEYS:
            raise BadInput(f"{len(self):,} keys in one request; the limit is {MAX_KEYS:,}")
        if len(self.data) != len(self) * KEY_BYTES or self.lengths.translate(None, _LENGTHS):
            raise BadInput(f"every key must have 1 to {KEY_BYTES} bytes")

    @classmethod
    def pack(cls, keys: "KeysLike") -> "Keys":
        """Pack an array with a key a row, or a list of bytes. A full-width array is not copied."""
        if isinstance(keys, Keys):
            return keys
        if hasattr(keys, "shape"):
            rows = on_host(keys, "keys")
            if rows.ndim != 2 or rows.dtype != np.uint8 or not 0 < rows.shape[1] <= KEY_BYTES:
                raise BadInput(
                    f"keys must be uint8 with shape (pages, at most {KEY_BYTES}), "
                    f"not {rows.dtype}{rows.shape}"
                )
            count, width = rows.shape
            if width < KEY_BYTES:
                rows = np.pad(rows, ((0, 0), (0, KEY_BYTES - width)))
            return cls(rows.ravel().data, bytes([width]) * count)
        if not isinstance(keys, Sequence) or isinstance(keys, bytes):
            raise BadInput(f"keys must be a uint8 array or a list of bytes, not {keys!r:.80}")
        if set(map(type, keys)) - {bytes}:
            keys = [key_bytes(key) for key in keys]
        if wrong := set(map(len, keys)).difference(_LENGTHS):
            raise BadInput(f"a key has {wrong.pop()} bytes; every key must have 1 to {KEY_BYTES}")
        return cls(np.array(keys, f"S{KEY_BYTES}").view(np.uint8).data, bytes(map(len, keys)))

    def __len__(self) -> int:
        return len(self.lengths)

    @classmethod
    def join(cls, parts: Sequence["Keys"]) -> Self:
        """A copy, which later writes to the callers' arrays do not reach."""
        data = b"".join(part.data for part in parts)
        return cls(memoryview(data), b"".join(part.lengths for part in parts))

    @property
    def rows(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8).reshape(-1, KEY_BYTES)

    def __getitem__(self, which: slice | NDArray[Any]) -> Self:
        """By a slice, positions or flags."""
        lengths = np.frombuffer(self.lengths, np.uint8)[which]
        return type(self)(self.rows[which].ravel().data, lengths.tobytes())

    def every(self, span: int) -> Self:
        """The last key of each `span`."""
        return self if span == 1 else self[span - 1 :: span]

    def distinct(self) -> Self:
        """Each key once, in order."""
        named = np.column_stack([self.rows, np.frombuffer(self.lengths, np.uint8)])
        return self[np.sort(np.unique(named.view(f"V{KEY_BYTES + 1}"), return_index=True)[1])]


KeysLike = NDArray[np.uint8] | Sequence[bytes] | Keys
_LENGTHS = bytes(range(1, KEY_BYTES + 1))
