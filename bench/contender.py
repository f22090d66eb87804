"""The calls through which every benchmark drives kvstore and each of its peers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from .buffers import Buffers, Slots
from .common import new_keys
from .shapes import Case, Group


class Unsupported(Exception):
    """This contender cannot run this case, and the message says why."""


class Loading(NamedTuple):
    wait: Callable[[], object]
    wait_layer: Callable[[int], object] | None = None  # none if it loads whole requests only


class Contender(ABC):
    """A store that holds `capacity` bytes. It attaches to one case at a time."""

    def __init__(self, device: str, capacity: int, cases: list[Case]) -> None:
        self.device, self.capacity, self.cases = device, capacity, cases
        self.random = np.random.default_rng(1)

    @abstractmethod
    def serve(self) -> AbstractContextManager[None]:
        """Run its servers. A process that is forked meanwhile can attach too."""

    @contextmanager
    def attached(self, case: Case, spare: int = 0) -> Iterator[Buffers]:
        self.case, self.shape = case, case.shape
        with ExitStack() as stack:
            stack.callback(torch.cuda.empty_cache)
            self.buffers = Buffers(case, self.device, self.allocate, spare)
            stack.callback(self.buffers.__dict__.clear)  # frees them, whoever still refers to them
            self.attach(stack)
            yield self.buffers

    def allocate(self, group: Group, slots: int) -> list[torch.Tensor]:
        return [torch.empty(slots, n, dtype=torch.uint8, device=self.device) for n in group.pieces]

    @abstractmethod
    def attach(self, stack: ExitStack) -> None:
        """Register `self.buffers`, until `stack` is closed."""

    def keys(self, pages: int) -> Any:
        """A new prompt, in the form that the other calls take."""
        return new_keys(pages, self.random)

    @abstractmethod
    def prepare(self) -> None:
        """Before a timed store: kvstore's pool is churned, and a peer's is emptied."""

    @abstractmethod
    def store(self, keys: Any, slots: Slots) -> Callable[[], object]:
        """Start a store. Returns the call that waits for its end."""

    def grow(self, keys: Any, slots: Slots) -> None:
        """Store a prompt that is to be loaded."""
        self.store(keys, slots)()
        self.settle(keys)

    def settle(self, keys: Any) -> None:
        """A peer may publish pages a moment after its store has ended. That is not timed."""
        for _ in range(200):
            with self.match(keys) as hit:
                if hit is not None:
                    return
            time.sleep(0.01)

    @abstractmethod
    def match(self, keys: Any) -> AbstractContextManager[Any]:
        """Look up and lease every page, or give None if any is missing."""

    @abstractmethod
    def load(self, hit: Any, slots: Slots) -> Loading:
        """Start a load."""

    def placement(self, hit: Any) -> dict[str, float]:
        """How a hit's pages lie in its memory, if it tells."""
        return {}

    @contextmanager
    def hit(self, keys: Any) -> Iterator[Any]:
        with self.match(keys) as hit:
            if hit is None:
                raise AssertionError("pages that were just stored are missing")
            yield hit

    def fetch(self, keys: Any, slots: Slots) -> None:
        with self.hit(keys) as hit:
            self.load(hit, slots).wait()

    def session(self) -> tuple[Any, Slots]:
        """Fill the buffers, and store them. Returns the keys, and the slots that they came from."""
        keys, source = self.keys(self.buffers.case.pages), self.buffers.slots()
        self.buffers.fill()
        self.prepare()
        self.grow(keys, source)
        return keys, source
