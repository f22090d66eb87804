"""`Cache`: one group of layers, attached to a pool."""

from operator import index
from typing import Any, Self

import msgspec
import numpy as np

from ..client import TIMEOUT_S, Client
from ..directory import DEFAULT_POOL, PathLike
from ..errors import BadInput
from ..hit import Hit
from ..keys import Keys, KeysLike, integers, key_bytes
from ..protocol import Write
from ..space import Space
from .arena import Arena
from .cpu import CpuMover
from .layout import Layers, Layout
from .mover import Ints, Mover
from .operations import Copier, Load, Store


class Cache:
    """Stores the slots of `layers` in a pool, and loads them back. It is thread-safe.

    layers: for each layer a tensor or array, or a tuple of them, with the slot as dimension 0.
        A dict gives the layers' global names, which keeps same-shaped groups and stages apart.
    namespace: the model and its weights.
    shard: which part of the state this rank holds, such as (rank, ranks). Leave it out for
        state that every rank holds in full.
    page_size, window: tokens in a page, and the pages that a hit needs (0 is all): see `Space`.
    """

    def __init__(
        self,
        layers: Layers,
        namespace: str,
        pool: PathLike = DEFAULT_POOL,
        *,
        shard: object = None,
        page_size: int = 1,
        window: int = 0,
        timeout: float = TIMEOUT_S,
    ) -> None:
        layout = Layout(layers, shard)
        self.space = Space(
            namespace, layout.digest, layout.page_bytes, index(page_size), index(window)
        )
        self._spaces = {self.space}
        self.client = Client(pool, timeout)
        try:
            connection = self.client.connection
            connection.header.check_fits(self.space)
            arena = Arena.of(connection.directory, connection.header)
            self._copier: Copier | None = Copier(layout, _mover(layout, arena))
        except BaseException:
            self.client.close()
            raise

    @property
    def namespace(self) -> str:
        """Set it when the weights change. Stores and hits from before keep the old one."""
        return self.space.namespace

    @namespace.setter
    def namespace(self, namespace: str) -> None:
        self.space = Space(namespace, *msgspec.structs.astuple(self.space)[1:])
        self._spaces.add(self.space)

    def lookup(self, keys: KeysLike, request_id: str | None = None) -> int:
        """How long a `match` would be. It leases nothing, so the answer may soon be stale."""
        return int(self.client.lookup([self.space], keys, request_id).max(initial=0))

    def match(self, keys: KeysLike, request_id: str | None = None) -> Hit:
        """The longest stored prefix of `keys`. It loads, whatever happens, until it is released."""
        return self.client.match([self.space], keys, request_id)

    def load(self, hit: Hit, slots: Any, layers: range | None = None) -> Load:
        """Start copying a hit's pages into `slots`, after the caller's work so far."""
        copier = self._open()
        if not isinstance(hit, Hit):
            raise BadInput(f"load takes the hit that match returns, not a {type(hit).__name__}")
        if hit.pool != self.client.connection.header.id:
            raise BadInput("this hit is from another pool")
        ours = self._spaces.intersection(hit.offsets)
        if not ours:
            raise BadInput("this hit is from another space: namespace, layers or shard differ")
        offsets = hit.offsets[self.space if self.space in ours else ours.pop()]
        slots = _slots(slots, len(offsets), "pages in the hit", copier.layout)
        taken = np.zeros(copier.layout.slots, bool)
        taken[slots] = True
        if np.count_nonzero(taken) < len(slots):
            twice = np.bincount(slots).argmax()
            raise BadInput(f"slot {twice} is given twice; each page needs a slot of its own")
        layers = copier.layers(layers)
        return Load(copier, offsets, slots, layers, hit.lease.use() if hit.lease else lambda: None)

    def store(
        self,
        keys: KeysLike,
        slots: Any,
        layers: range | None = None,
        *,
        parent: Any = None,
        split: tuple[int, int] = (0, 1),
    ) -> Store:
        """Start saving the pages that the pool lacks, after the caller's work so far.

        layers: the ones that are ready; give the rest to `Store.add`.
        parent: the key before the first, if `keys` are the tail of a chain.
        split: (rank, ranks), to write only this rank's share of pages that all ranks hold.
        """
        copier, packed = self._open(), Keys.pack(keys)
        slots = _slots(slots, len(packed), "keys", copier.layout)
        rank, ranks = split
        if not 0 <= rank < ranks:
            raise BadInput(f"split must be (rank, ranks) with 0 <= rank < ranks, not {split}")
        head = Keys.pack([] if parent is None else [key_bytes(parent)])
        start, stop = (int(len(packed) * r // ranks) for r in (rank, rank + 1))
        write = Write(self.space, head + packed, len(head) + start, len(head) + stop)
        return Store(
            copier, self.client, write, slots[start:stop], bool(head), copier.layers(layers)
        )

    def close(self) -> None:
        """Wait for loads and stores, release this cache's hits, and detach."""
        copier, self._copier = self._copier, None
        try:
            if copier and not self.client.connection.locks.inherited:
                copier.close()
        finally:
            self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Copier:
        self.client.connection.check()
        if self._copier is None:
            raise BadInput("this cache is closed")
        return self._copier


def _mover(layout: Layout, arena: Arena) -> Mover:
    if layout.device == "cpu":
        return CpuMover(layout, arena)
    from .gpu import GpuMover  # torch and Triton are needed only from here

    return GpuMover(layout, arena)


def _slots(given: Any, count: int, of: str, layout: Layout) -> Ints:
    slots = integers(given, "slots")
    if len(slots) != count:
        raise BadInput(f"{count} {of} but {len(slots)} slots; their lengths must be equal")
    if (wrong := slots[slots.view(np.uint64) >= layout.slots]).size:
        raise BadInput(f"slot {wrong[0]} is out of range: the layers have {layout.slots} slots")
    return slots
