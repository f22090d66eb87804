"""Mooncake Store, with an object for each page of a group, and no RDMA.

On a CPU its memory is in a `mooncake_client` process, which copies from and to buffers that it
shares with the engine. It cannot share a GPU's, so there its memory is in the engine. Lookups
go straight to its master.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import mooncake
import numpy as np
import torch
from mooncake.store import MooncakeDistributedStore, MooncakeHostMemAllocator

from kvstore.tiers.cluster import SETTINGS

from ..buffers import Slots
from ..contender import Contender, Loading, Unsupported
from ..shapes import Group
from . import HOST, SLACK, server

MASTER, CLIENT = 50051, 50052
SCRATCH = 2**20  # the calls here copy straight from and to registered buffers
SHARED_BYTES = 2**20  # less goes by TCP: on a busy CPU, sharing with 64 clients failed
MOST_PIECES = 150_000
Keys = list[list[str]]  # for each group


def _ok(status: int) -> None:
    if status:
        raise RuntimeError(f"Mooncake returned {status}")


def _client(segment: int, stack: ExitStack) -> MooncakeDistributedStore:
    store = MooncakeDistributedStore()
    scratch = 256 * SCRATCH if segment else SCRATCH  # it may stage a GPU's bytes
    _ok(store.setup(HOST, "P2PHANDSHAKE", segment, scratch, "tcp", "", f"{HOST}:{MASTER}"))
    stack.callback(store.close)
    return store


class Mooncake(Contender):
    @contextmanager
    def serve(self) -> Iterator[None]:
        size, programs = self.capacity + SLACK, Path(mooncake.__path__[0])
        os.environ.update(MC_STORE_MEMCPY="1", MC_STORE_PIN_MEMORY_MAX_BYTES=str(2 * size))
        os.environ.update({k: v for k, v in SETTINGS.items() if k.startswith("MC_TCP")})
        os.environ.update(GLOG_minloglevel="2", MC_LOG_LEVEL="ERROR")
        master = [f"--rpc_address={HOST}", f"--metrics_host={HOST}", "--enable_metric_reporting=0"]
        client = [f"--host={HOST}", "--metadata_server=P2PHANDSHAKE"]
        client += [f"--global_segment_size={size}", f"--threads={min(os.cpu_count(), 8)}"]
        with ExitStack() as stack:
            stack.enter_context(server(MASTER, programs / "mooncake_master", *master))
            if self.device == "cpu":
                stack.enter_context(server(CLIENT, programs / "mooncake_client", *client))
            else:
                self._store = self._direct = _client(size, stack)
            yield

    def allocate(self, group: Group, slots: int) -> list[torch.Tensor]:
        if self.device != "cpu" and slots * len(group.pieces) > MOST_PIECES:
            raise Unsupported("it makes a driver call for each piece, which would take minutes")
        size = slots * sum(group.pieces)
        if self.device == "cpu":
            address = MooncakeHostMemAllocator().alloc(size)
            memory = torch.frombuffer(
                (ctypes.c_byte * size).from_address(address), dtype=torch.uint8
            )
        else:
            memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        return [part.view(slots, -1) for part in memory.split([slots * n for n in group.pieces])]

    def attach(self, stack: ExitStack) -> None:
        self._layouts = []
        if self.device == "cpu":
            for tensors in self.buffers.groups:
                stack.callback(MooncakeHostMemAllocator().free, tensors[0].data_ptr())
            self._store = self._direct = _client(0, stack)
        if self.device == "cpu" and self.case.bytes >= SHARED_BYTES:
            self._store = MooncakeDistributedStore()
            _ok(self._store.setup_dummy(0, SCRATCH, f"{HOST}:{CLIENT}"))
            stack.callback(self._store.close)
        for group, tensors in zip(self.shape.groups, self.buffers.groups, strict=True):
            bases = np.array([tensor.data_ptr() for tensor in tensors])
            _ok(self._store.register_buffer(int(bases[0]), sum(t.nbytes for t in tensors)))
            stack.callback(self._store.unregister_buffer, int(bases[0]))
            self._layouts.append((bases, group.pieces))

    def keys(self, pages: int) -> Keys:
        names = [key.tobytes().hex() for key in super().keys(pages)]
        groups = enumerate(self.shape.groups)
        return [[f"{name}_{g}" for name in names[-group.pages(pages) :]] for g, group in groups]

    def prepare(self) -> None:
        self._store.remove_all(True)

    def _copy(self, call: Callable[..., list[int]], keys: Keys, slots: Slots) -> None:
        for names, each, (bases, pieces) in zip(keys, slots, self._layouts, strict=True):
            call(names, (bases + np.outer(each, pieces)).tolist(), [pieces] * len(names))

    def store(self, keys: Keys, slots: Slots) -> Callable[[], object]:
        self._copy(self._store.batch_put_from_multi_buffers, keys, slots)
        return int

    @contextmanager
    def match(self, keys: Keys) -> Iterator[Any]:
        """This call grants a lease, which ends on a timer."""
        found = [self._direct.batch_is_exist(names) for names in keys]
        yield keys if all(each.count(1) == len(each) for each in found) else None

    def load(self, hit: Keys, slots: Slots) -> Loading:
        self._copy(self._store.batch_get_into_multi_buffers, hit, slots)
        return Loading(int)
