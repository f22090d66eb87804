"""`Cache`: one group of layers, attached to a pool."""

from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from operator import index
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from msgspec.structs import replace

from ..client import TIMEOUT_S, Client
from ..directory import PathLike
from ..errors import BadInput
from ..hit import Hit
from ..keys import Keys, KeysLike, integers, key_bytes
from ..protocol import Loaded, Write
from ..space import Space
from .arena import Arena
from .cpu import CpuMover
from .layout import Layers, Layout
from .mover import Ints, Mover, Slots, select
from .operations import Copier, Load, PoolLoad, Store

if TYPE_CHECKING:
    from .split import Exchange


class Cache:
    """Stores the slots of `layers` in a pool, and loads them back. It is thread-safe.

    layers: for each layer a tensor or array, or a tuple of them, with the slot as dimension 0.
        A dict gives the layers' global names, which keeps same-shaped groups and stages apart.
    namespace: the model and its weights.
    pool: its directory, or an open `Client`, which several caches can share and none closes.
    shard: which part of the state this rank holds, such as (rank, ranks). Leave it out for
        state that every rank holds in full.
    page_size, window: tokens in a page, and the pages that a hit needs (0 is all): see `Space`.
    exchange: has large loads split between the ranks that hold these pages: see `SplitLoad`.
    dma, pack: on a GPU, load runs of pages by the copy engine; store bf16 packed.
    """

    def __init__(
        self,
        layers: Layers,
        namespace: str,
        pool: PathLike | Client | None = None,
        *,
        shard: object = None,
        page_size: int = 1,
        window: int = 0,
        timeout: float = TIMEOUT_S,
        exchange: "Exchange | None" = None,
        dma: bool = False,
        pack: bool = False,
    ) -> None:
        layout = Layout(layers, shard)
        space = Space(namespace, layout.digest, layout.page_bytes, index(page_size), index(window))
        if exchange and str(exchange.memory.device) != layout.device:
            raise BadInput(f"the exchange is on {exchange.memory.device}, not {layout.device}")
        with ExitStack() as stack:
            self.client = (
                pool if isinstance(pool, Client) else stack.enter_context(Client(pool, timeout))
            )
            connection = self.client.connection
            connection.header.check_fits(space)
            arena = Arena.of(connection.directory, connection.header)
            mover = _mover(layout, arena, dma, pack)
            if exchange:
                mover.prepare_shuttles()
            self.space = replace(space, packed_bytes=mover.packed_bytes)
            self._spaces, self._exchange = {self.space}, exchange
            self._copier: Copier | None = Copier(layout, mover)
            self._owned = stack.pop_all()

    @property
    def namespace(self) -> str:
        """Set it when the weights change. Stores and hits from before keep the old one."""
        return self.space.namespace

    @namespace.setter
    def namespace(self, namespace: str) -> None:
        if namespace != self.space.namespace:
            self.space = self.space.renamed(namespace)
            self._spaces.add(self.space)

    def lookup(self, keys: KeysLike, request_id: str | None = None) -> int:
        """How long a `match` would be. It leases nothing, so the answer may soon be stale."""
        return int(self.client.lookup([self.space], keys, request_id).max(initial=0))

    def match(self, keys: KeysLike, request_id: str | None = None, wait: float = 0.0) -> Hit:
        """The longest stored prefix of `keys`. It loads, whatever happens, until it is released.

        wait: the most seconds to wait for lower tiers to bring up more of it.
        """
        return self.client.match([self.space], keys, request_id, wait=wait)

    def load(
        self,
        hit: Hit | Sequence[Hit],
        slots: Any,
        layers: range | None = None,
        *,
        trusted: bool = False,
        split: bool = True,
    ) -> Load:
        """Start copying a hit's pages into `slots`, after the caller's work so far.

        Several hits load as one, so that each layer arrives for all of them together.
        trusted: leave slots that are on a GPU unread, as reading them would wait for it. The
            caller vouches that they are in range and that no other copy uses them.
        split: if false, the exchange is not used, so other ranks need not make this call.
        """
        copier, exchange = self._open(), self._exchange if split else None
        layers, slots = copier.layers(layers), _slots(slots, copier.layout, trusted)
        hits: Sequence[Any] = hit if isinstance(hit, list | tuple) else [hit]
        start = partial(self._start, copier, hits, slots, layers)
        if plan := exchange and exchange.plan(copier, len(slots), layers):
            from .split import SplitLoad

            return SplitLoad(plan, copier, slots, start)
        return start()

    def _start(
        self,
        copier: Copier,
        hits: Sequence[Any],
        slots: Slots,
        layers: range,
        parts: Sequence[slice] | None = None,
    ) -> Load:
        """Load all the pages, or some parts of them."""
        places = np.concatenate([np.empty(0, np.int64), *map(self._offsets, hits)])
        _check(slots, len(places), "pages in the hit", copier)
        if isinstance(slots, np.ndarray):
            taken = np.zeros(copier.layout.slots, bool)
            taken[slots] = True
            if np.count_nonzero(taken) < len(slots):
                twice = np.bincount(slots).argmax()
                raise BadInput(f"slot {twice} is given twice; each page needs a slot of its own")
        if parts is not None:
            wait(copier.stores.last(slots) + copier.loads_of(slots))  # an exchange would not
            places, slots = select(places, parts), select(slots, parts)
        with ExitStack() as leases:
            for each in hits:
                if each.lease:
                    leases.callback(each.lease.use())
            load = PoolLoad(copier, places, slots, layers, leases.pop_all().close)
        self.client.connection.notes.append(Loaded(self.namespace, load.bytes))
        return load

    def _offsets(self, hit: Any) -> Ints:
        if not isinstance(hit, Hit):
            raise BadInput(f"load takes the hit that match returns, not a {type(hit).__name__}")
        if hit.pool != self.client.connection.header.id:
            raise BadInput("this hit is from another pool")
        ours = self._spaces.intersection(hit.offsets)
        if not ours:
            raise BadInput("this hit is from another space: namespace, layers or shard differ")
        return hit.offsets[self.space if self.space in ours else ours.pop()]

    def store(
        self,
        keys: KeysLike,
        slots: Any,
        layers: range | None = None,
        *,
        parent: Any = None,
        split: tuple[int, int] = (0, 1),
        trusted: bool = False,
    ) -> Store:
        """Start saving the pages that the pool lacks, after the caller's work so far.

        layers: the ones that are ready; give the rest to `Store.add`.
        parent: the key before the first, if `keys` are the tail of a chain.
        split: (rank, ranks), to write only this rank's share of pages that all ranks hold.
        trusted: as in `load`.
        """
        copier, packed = self._open(), Keys.pack(keys)
        slots = _slots(slots, copier.layout, trusted)
        _check(slots, len(packed), "keys", copier)
        rank, ranks = split
        if not 0 <= rank < ranks:
            raise BadInput(f"split must be (rank, ranks) with 0 <= rank < ranks, not {split}")
        head = Keys.pack([] if parent is None else [key_bytes(parent)])
        turn = (rank + sum(packed.data[:1])) % ranks  # or one rank would write every lone page
        start, stop = (int(len(packed) * r // ranks) for r in (turn, turn + 1))
        write = Write(self.space, Keys.join([head, packed]), len(head) + start, len(head) + stop)
        return Store(
            copier, self.client, write, slots[start:stop], bool(head), copier.layers(layers)
        )

    def close(self) -> None:
        """Wait for loads and stores, release this cache's hits, and detach."""
        copier, self._copier = self._copier, None
        with self._owned:
            if copier and not self.client.connection.locks.inherited:
                copier.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Copier:
        self.client.connection.check()
        if self._copier is None:
            raise BadInput("this cache is closed")
        return self._copier


def _mover(layout: Layout, arena: Arena, dma: bool, pack: bool) -> Mover:
    if layout.device == "cpu":
        return CpuMover(layout, arena)
    from .gpu import GpuMover  # torch and Triton are needed only from here

    return GpuMover(layout, arena, dma, pack)


def _slots(given: Any, layout: Layout, trusted: bool) -> Slots:
    unread = trusted and layout.device != "cpu" and getattr(given, "is_cuda", False)
    return given if unread else integers(given, "slots")


def _check(slots: Slots, count: int, of: str, copier: Copier) -> None:
    layout = copier.layout
    if len(slots) != count:
        raise BadInput(f"{count} {of} but {len(slots)} slots; their lengths must be equal")
    if (
        isinstance(slots, np.ndarray)
        and (wrong := slots[slots.view(np.uint64) >= layout.slots]).size
    ):
        raise BadInput(f"slot {wrong[0]} is out of range: the layers have {layout.slots} slots")
    copier.check_exchanged(slots)
