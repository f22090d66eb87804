"""How both tiers name a page, and tell that it is whole. See docs/tiers.md."""

from hashlib import sha256

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from ..keys import KEY_BYTES, Keys
from ..space import Space
from .tier import Offsets

Words = NDArray[np.uint64]


def digest(space: Space) -> bytes:
    """A space by its content, so the same in every pool."""
    sizes = space.page_bytes, space.page_size, space.window, space.packed_bytes
    return sha256(msgspec.json.encode([space.namespace, space.layout, *sizes])).digest()[:16]


def full_names(space: Space, keys: Keys) -> list[bytes]:
    """Each page's space, padded key and key length."""
    rows = np.empty((len(keys), 16 + KEY_BYTES + 1), np.uint8)
    rows[:, :16] = np.frombuffer(digest(space), np.uint8)
    rows[:, 16:-1] = np.frombuffer(keys.data, np.uint8).reshape(-1, KEY_BYTES)
    rows[:, -1] = np.frombuffer(keys.lengths, np.uint8)
    names: list[bytes] = rows.view(f"V{rows.shape[1]}").ravel().tolist()
    return names


def hashes(names: list[bytes]) -> tuple[Words, Words]:
    """Two halves of each name's hash: one to find the page by, and one to salt its checksum."""
    both = np.frombuffer(b"".join(map(xxh3_128_digest, names)), ">u8").astype(np.uint64)
    return both[::2], both[1::2]


def checksums(
    arena: NDArray[np.uint8],
    offsets: Offsets,
    room: int,
    encoding: int,
    salts: Words,
    epochs: Words | int = 0,
) -> Words:
    """Each covers a page's space, key, encoding, epoch and bytes."""
    seeds = (salts ^ np.asarray(epochs, np.uint64) ^ np.uint64(encoding << 63)).tolist()
    pages = map(arena.data.__getitem__, map(slice, offsets.tolist(), (offsets + room).tolist()))
    return np.fromiter(map(xxh3_64_intdigest, pages, seeds), np.uint64, len(offsets))


def tag(namespace: str) -> int:
    """Namespaces that share these 32 bits are flushed together, which costs only hits."""
    return xxh3_64_intdigest(namespace.encode()) >> 32
