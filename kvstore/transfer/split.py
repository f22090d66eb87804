"""Loads of pages that several ranks hold in full. Each rank reads its share from the pool, and
they exchange the shares on their devices."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..errors import BadInput, Error
from .mover import Slots, layer_groups
from .operations import Copier, Load, check_layer

STAGING_BYTES = 128 * 2**20
LEAST_BYTES = 128 * 2**20  # which take the link 2.5 ms; a vote and ten collectives cost about 1

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in 2.13


class Exchange:
    """Process groups of our own, each of `ranks` neighbouring ranks, and memory to exchange in.

    Every rank of torch.distributed's world must make it at the same point. Loads of under
    `least_bytes` are not split.
    """

    def __init__(self, ranks: int, device: Any, least_bytes: int = LEAST_BYTES) -> None:
        if not dist.is_initialized() or ranks < 1 or dist.get_world_size() % ranks:
            world = dist.get_world_size() if dist.is_initialized() else "no"
            raise BadInput(f"torch.distributed has {world} ranks, which make no groups of {ranks}")
        backend = "gloo" if torch.device(device).type == "cpu" else "cpu:gloo,cuda:nccl"
        self.group, _ = dist.new_subgroups(ranks, backend=backend)
        self.rank, self.ranks, self.least_bytes = dist.get_rank(self.group), ranks, least_bytes
        self.memory = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=device)
        self.mark: Any = None  # its last use
        self.gather(16)  # connects the ranks now, and not in a request
        self.memory[0].item()
        self.agree(0)

    def agree(self, digest: int) -> bool:
        """Whether all ranks say the same, and none says -1."""
        votes = torch.tensor([digest, -digest], device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MIN, self.group)
        least, most = votes.tolist()
        return bool(0 <= least == -most)

    def gather(self, size: int) -> None:
        whole = self.memory[: size * self.ranks]
        own = whole[size * self.rank :][:size]
        _all_gather(whole, own, self.group)

    def plan(self, copier: Copier, pages: int, layers: range) -> "Plan | None":
        """None if such a load is not split. That must depend on nothing that ranks differ in."""
        size = pages * copier.layout.bytes_in(layers)
        if self.ranks == 1 or not size or size < self.least_bytes:
            return None
        groups = layer_groups(layers, size // self.ranks)
        most = len(self.memory) // self.ranks // max(map(copier.layout.bytes_in, groups))
        return Plan(self, pages, most, groups) if most else None


class Plan:
    """The pages go in rounds that fill the memory, and a rank has one stretch of each round."""

    def __init__(self, exchange: Exchange, pages: int, most: int, groups: list[range]) -> None:
        self.exchange, self.groups, self.rounds = exchange, groups, []
        self.own, self.others = list[slice](), list[slice]()
        for start in range(0, pages, most * exchange.ranks):
            stop = min(start + most * exchange.ranks, pages)
            each = -(-(stop - start) // exchange.ranks)
            first, last = (min(start + each * (exchange.rank + i), stop) for i in (0, 1))
            self.rounds.append((slice(start, stop), slice(first, last), each))
            self.own.append(slice(first, last))
            self.others += slice(start, first), slice(last, stop)


class SplitLoad:
    """A `Load` in which only `wait_layer` and `wait` bring the other ranks' pages. All ranks must
    call them in the same order, on the thread that issues their other collectives.

    start: loads some of the pages from the pool. If it fails on any rank, that rank raises, and
        the others load all their pages themselves.
    """

    def __init__(
        self, plan: Plan, copier: Copier, slots: Slots, start: Callable[[Sequence[slice]], Load]
    ) -> None:
        self._plan, self._layout, self._began = plan, copier.layout, time.perf_counter()
        self._layers = range(plan.groups[0].start, plan.groups[-1].stop)
        self._loads: list[Load] = []
        self._left, self._marks, self.seconds = deque(plan.groups), dict[int, Any](), 0.0
        self._broken, digest = False, -1
        try:
            try:
                self._mover = mover = copier.mover
                self._slots, self._ready = mover.on_device(slots), mover.mark()
                self._loads.append(start(plan.own))
                shape = len(slots), self._layers.start, self._layers.stop
                digest = hash((*shape, int(self._layout.digest, 16))) % 2**62
            finally:
                agreed = plan.exchange.agree(digest)
            if not agreed:
                self._left.clear()
                self._loads.append(start(plan.others))
        except BaseException:
            for load in self._loads:  # the caller gets no handle, and may reuse the slots
                load.wait()
            raise
        self.bytes = sum(load.bytes for load in self._loads)
        self._exchanged = weakref.finalize(self, copier.unexchanged.pop, id(self), None)
        if agreed and isinstance(slots, np.ndarray):
            copier.unexchanged[id(self)] = slots

    def wait_layer(self, layer: int) -> None:
        layer = check_layer(layer, self._layers)
        while self._left and self._left[0].start <= layer:
            if self._broken:
                raise Error("an exchange of this load failed, and the ranks are out of step")
            self._broken = True
            self._exchange(self._left[0])
            self._broken = False
            self._left.popleft()
        if not self._left:
            self._exchanged()
        for load in self._loads:
            load.wait_layer(layer)
        if layer in self._marks:
            self._mover.follow(self._marks[layer])

    def _exchange(self, group: range) -> None:
        exchange, mover, slots = self._plan.exchange, self._mover, self._slots
        width, address = self._layout.bytes_in(group), exchange.memory.data_ptr()
        self._loads[0].wait_layer(group[-1])
        for mark in self._ready, exchange.mark or self._ready:
            mover.follow(mark)
        for every, own, each in self._plan.rounds if width else ():
            if own.start < own.stop:
                mover.shuttle(address + exchange.rank * each * width, slots[own], group, load=False)
            exchange.gather(each * width)
            mover.shuttle(address, slots[every], group, load=True)
        exchange.mark = mover.mark()
        self._marks |= dict.fromkeys(group, exchange.mark)

    def landed(self) -> bool:
        return all(load.done() for load in self._loads)

    def done(self) -> bool:
        return not self._left and self.landed() and self._reached(wait=False)

    def wait(self) -> None:
        self.wait_layer(self._layers[-1])
        for load in self._loads:
            load.wait()
        self._reached(wait=True)

    def _reached(self, wait: bool) -> bool:
        last = self._marks.get(self._layers[-1])
        if last is not None and not self._mover.reached(last, wait):
            return False
        self.seconds = self.seconds or time.perf_counter() - self._began
        return True
