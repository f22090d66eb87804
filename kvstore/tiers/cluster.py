"""The cluster tier: a Mooncake Store, in which an object is a label and then one page."""

import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import compress
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BadInput, Error, Unavailable
from ..keys import Keys
from ..pool.files import available_memory
from ..sizes import size_text
from ..space import PACKED, RAW, Space
from .checks import Words, checksums, digest, full_names, hashes, tag
from .tier import ABSENT, Offsets

LABEL = np.dtype([("checksum", "<u8"), ("space", "V16")])
BATCH, THREADS = 1024, 8  # pages in one transfer, and transfers at once
MIN_MEMORY = 2**24
CHECK_BYTES = 2**23  # a thread's share of the checksums
WRONG_SIZE, NOT_READY, NOT_FOUND, EXISTS, TRANSFER_FAILED = -600, -703, -704, -705, -800
ABANDONED = 50.0  # Mooncake returns from a transfer after 60 s, but does not stop it

SETTINGS = {
    "MC_LOG_LEVEL": "ERROR",
    "MC_STORE_CLIENT_SETUP_RETRIES": "1",
    "MC_RPC_CONNECT_TIMEOUT_MS": "2000",
    "MC_RPC_TIMEOUT_MS": "5000",
    "MC_TCP_STATUS_TIMEOUT_SEC": "5",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "5",
    "MC_TCP_SLICE_SIZE": str(2**20),
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": str(2 * BATCH * THREADS),
}

log = logging.getLogger(__name__)


def join(address: str, memory: int, host: str, protocol: str) -> Any:
    """A Mooncake client that lends `memory` bytes."""
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    if code := store.setup(host, "P2PHANDSHAKE", memory, 0, protocol, "", address):
        raise Unavailable(
            f"cannot join the Mooncake master at {address} as {host} over {protocol} "
            f"(its error {code}); check that mooncake_master runs there"
        )
    return store


def own_address(address: str) -> str:
    """Ours on the route to the master. No packet is sent."""
    name, _, port = address.rpartition(":")
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((name, int(port)))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise Unavailable(f"there is no route to the master at {address}: {error}") from None


def prefix(namespace: str | None) -> str:
    return "kvstore/1/" if namespace is None else f"kvstore/1/{tag(namespace):08x}/"


def objects(space: Space, encoding: int, names: list[bytes]) -> list[str]:
    return list(map(f"{prefix(space.namespace)}{encoding}/".__add__, map(bytes.hex, names)))


class Cluster:
    """A `Tier`. It lends `memory` bytes to the cluster, which peers reach at `host`."""

    @staticmethod
    def prepare(
        address: str, memory: int = 0, host: str | None = None, protocol: str = "tcp"
    ) -> None:
        """Say why these will not do, without connecting."""
        name, _, port = address.rpartition(":")
        if not name or "/" in name or not (port.isdecimal() and 0 < int(port) < 2**16):
            raise BadInput(f"--cluster is {address!r}; give the master's HOST:PORT")
        most = available_memory()
        if memory and not MIN_MEMORY <= memory <= most:
            raise BadInput(
                f"--cluster-memory is {size_text(memory)}; give 0, or from "
                f"{size_text(MIN_MEMORY)} to the {size_text(most)} that are available"
            )
        if protocol not in ("tcp", "rdma"):
            raise BadInput(f"--cluster-protocol is {protocol!r}; give tcp or rdma")
        if host in ("", "0.0.0.0", "::"):
            raise BadInput(f"--cluster-host is {host!r}; give an address that peers can reach")
        if not find_spec("mooncake"):
            raise Error("--cluster needs Mooncake; install this package's extra named cluster")

    def __init__(
        self,
        arena: NDArray[np.uint8],
        address: str,
        memory: int = 0,
        host: str | None = None,
        protocol: str = "tcp",
    ) -> None:
        self.prepare(address, memory, host, protocol)
        self.counts = Counter(damaged_pages=0, read_errors=0, write_errors=0, written_bytes=0)
        self._arena, self._rdma = arena, protocol == "rdma"
        self._store = join(address, memory, host or own_address(address), protocol)
        self._labels = np.zeros((THREADS, BATCH), LABEL)
        self._spare: SimpleQueue[NDArray[np.void]] = SimpleQueue()
        self._counting, self._checkers = threading.Lock(), ThreadPoolExecutor(THREADS)
        for labels in self._labels:
            self._spare.put(labels)
        for buffer in arena, self._labels:
            if code := self._store.register_buffer(buffer.ctypes.data, buffer.nbytes):
                self.close()
                raise Error(
                    f"Mooncake cannot register {size_text(buffer.nbytes)} (its error {code}); "
                    "for rdma, raise the limit on locked memory"
                )

    def find(self, space: Space, keys: Keys) -> NDArray[np.int8]:
        return self._find(space, full_names(space, keys))

    def put(self, space: Space, encoding: int, keys: Keys, offsets: Offsets) -> None:
        names, room = full_names(space, keys), space.room_as(encoding)
        for pages, labels in self._batches(np.flatnonzero(self._find(space, names) == ABSENT)):
            batch, at = [names[i] for i in pages], offsets[pages]
            labels["checksum"] = self._checksums(batch, at, room, encoding)
            labels["space"] = digest(space)
            put = self._store.batch_put_from_multi_buffers
            codes = self._move(put, objects(space, encoding, batch), labels, at, room)
            failed = (codes != 0) & (codes != EXISTS)
            self._count(write_errors=failed.sum(), written_bytes=(codes == 0).sum() * room)

    def get(self, space: Space, encoding: int, keys: Keys, offsets: Offsets) -> NDArray[np.bool_]:
        names, room = full_names(space, keys), space.room_as(encoding)
        arrived = np.zeros(len(keys), bool)
        for pages, labels in self._batches(np.arange(len(keys))):
            batch, at = names[pages[0] : pages[-1] + 1], offsets[pages]
            wanted = objects(space, encoding, batch)
            codes = self._move(self._store.batch_get_into_multi_buffers, wanted, labels, at, room)
            sums = self._checksums(batch, at, room, encoding)
            whole = (codes > 0) & (sums == labels["checksum"])
            whole &= labels["space"] == np.void(digest(space))
            arrived[pages] = whole
            if not whole.all():
                self._failed(list(compress(wanted, ~whole)), codes[~whole], LABEL.itemsize + room)
        return arrived

    def flush(self, namespace: str | None) -> None:
        """For every node: only so does it outlast this one's memory."""
        _answered(self._store.remove_by_regex(f"^{prefix(namespace)}", True))

    def close(self) -> None:
        self._store.close()

    def _find(self, space: Space, names: list[bytes]) -> NDArray[np.int8]:
        found = np.full(len(names), ABSENT, np.int8)
        for encoding in (PACKED, RAW) if space.packed_bytes else (RAW,):
            if len(rest := np.flatnonzero(found == ABSENT)):
                asked = objects(space, encoding, list(compress(names, found == ABSENT)))
                # Asking renews a lease, and the master evicts the oldest: so the head goes last.
                codes = np.array(self._store.batch_is_exist(asked[::-1]))[::-1]
                _answered(codes.min())
                found[rest[codes == 1]] = encoding
        return found

    def _batches(self, pages: Offsets) -> Iterator[tuple[Offsets, NDArray[np.void]]]:
        """Pages, each batch with registered memory for its labels."""
        labels = self._spare.get()
        try:
            for start in range(0, len(pages), BATCH):
                batch = pages[start : start + BATCH]
                labels[: len(batch)] = np.zeros((), LABEL)
                yield batch, labels[: len(batch)]
        finally:
            self._spare.put(labels)

    def _checksums(self, names: list[bytes], offsets: Offsets, room: int, encoding: int) -> Words:
        salts, step = hashes(names)[1], max(CHECK_BYTES // room, 1)

        def some(i: int) -> Words:
            return checksums(
                self._arena, offsets[i : i + step], room, encoding, salts[i : i + step]
            )

        return np.concatenate([*self._checkers.map(some, range(0, len(names), step))])

    def _move(
        self,
        call: Callable[..., list[int]],
        names: list[str],
        labels: NDArray[np.void],
        offsets: Offsets,
        room: int,
    ) -> NDArray[np.int64]:
        at = labels.ctypes.data + np.arange(len(labels)) * LABEL.itemsize
        buffers = np.column_stack((at, offsets + self._arena.ctypes.data)).tolist()
        clocks = time.time, time.monotonic  # Mooncake's limit is on the first, which may jump
        began = [clock() for clock in clocks]
        codes = np.array(call(names, buffers, [[LABEL.itemsize, room]] * len(names)))
        if any(clock() - then > ABANDONED for clock, then in zip(clocks, began, strict=True)):
            _give_up(f"a transfer took more than {ABANDONED:g} s")
        return codes

    def _failed(self, names: list[str], codes: NDArray[np.int64], size: int) -> None:
        """Count what a get lost, and remove damaged objects so that they can be put again."""
        damaged = list(compress(names, codes > 0))
        # An object of the wrong size fails as a transfer from a dead peer does.
        if unsure := list(compress(names, np.isin(codes, (WRONG_SIZE, TRANSFER_FAILED)))):
            for name, copies in self._store.batch_get_replica_desc(unsure).items():
                held = (each.get_memory_descriptor() for each in copies if each.is_memory_replica())
                damaged += [name] * any(each.buffer_descriptor.size != size for each in held)
        lost = int((~np.isin(codes, (NOT_FOUND, NOT_READY))).sum())
        self._count(damaged_pages=len(damaged), read_errors=lost - len(damaged))
        if damaged:
            self._store.batch_remove(damaged, True)
        if self._rdma and TRANSFER_FAILED in codes:  # other requests may still be on the wire
            _give_up("an RDMA read failed")

    def _count(self, **counts: Any) -> None:
        with self._counting:
            self.counts.update({name: int(count) for name, count in counts.items()})


def _answered(code: int) -> None:
    if code < 0:
        raise Unavailable(f"the Mooncake master does not answer (its error {code})")


def _give_up(cause: str) -> None:
    log.error("%s and may still reach the arena, so the cluster tier's process ends", cause)
    os._exit(1)
