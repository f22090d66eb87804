"""Tells cache-aware routers what the pool holds, through vLLM's own KV events.

A thread asks the pool about pages that the engine has saved or hit, and then keeps asking. So it
sees them go whatever the cause: eviction, a flush, new weights, or a pool that lost them.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import compress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from ...client import Client
from ...errors import Unavailable
from ...keys import Keys, KeysLike
from ...space import Space
from ..engines import survived
from .groups import Group
from .progress import Progress

SWEEP_KEYS, SWEEP_S = 8192, 0.1


class Events:
    def __init__(
        self, client: Client, manager: Any, groups: list[Group], spaces: Callable[[], list[Space]]
    ) -> None:
        self._client, self._manager, self._spaces = client, manager, spaces
        self._told: dict[Group, dict[bytes, Any]] = {g: {} for g in groups if not g.window}
        self._news: SimpleQueue[tuple[Progress, int, int] | bool] = SimpleQueue()
        self.ready: deque[Any] = deque()
        self.unsettled = self._settled = 0
        threading.Thread(target=self._run, name="kvstore-events", daemon=True).start()

    def offer(self, progress: Progress, start: int, stop: int) -> None:
        """These of a request's tokens may be in the pool."""
        self.unsettled += 1
        self._news.put((progress, start, stop))

    def cleared(self) -> None:
        """vLLM has told routers to forget all that it has published."""
        self._news.put(True)

    def busy(self) -> bool:
        return self.unsettled > self._settled or bool(self.ready)

    def take(self) -> list[Any]:
        return [self.ready.popleft() for _ in range(len(self.ready))]

    def close(self) -> None:
        self._news.put(False)

    def _run(self) -> None:
        sweep, due = self._sweep(), 0.0
        with self._client:
            while True:
                with suppress(Empty):
                    if not (news := self._news.get(timeout=SWEEP_S)):
                        return
                    for group, told in self._told.items():
                        if news is True:  # some may have been published after vLLM's own event
                            self._remove(group, [*told])
                            continue
                        with survived("event"), suppress(Unavailable):
                            self._announce(group, *news)
                    self._settled += news is not True
                if time.monotonic() > due:
                    next(sweep)
                    due = time.monotonic() + SWEEP_S

    def _present(self, group: Group, keys: KeysLike) -> NDArray[np.bool_]:
        keys = Keys.pack(keys)
        spaces = [s for s in self._spaces() if (s.page_size, s.window) == (group.tokens, 0)]
        return np.asarray(np.all([self._client.probe(s, keys)[0] >= 0 for s in spaces], axis=0))

    def _announce(self, group: Group, progress: Progress, start: int, stop: int) -> None:
        told, size = self._told[group], group.tokens
        keys = [row.tobytes() for row in progress.keys(start, stop, size)]
        if all(key in told for key in keys):
            return
        new = self._present(group, keys) & [key not in told for key in keys]
        for first, last in (
            np.flatnonzero(np.diff(new, prepend=0, append=0)).reshape(-1, 2).tolist()
        ):
            event = self._stored(group, progress, start + first * size, start + last * size)
            told.update(zip(keys[first:last], event.block_hashes, strict=True))
            self.ready.append(event)

    def _stored(self, group: Group, progress: Progress, start: int, stop: int) -> Any:
        """As vLLM describes its own blocks."""
        blocks, request, size = self._manager.block_pool, progress.request, group.tokens
        hashes = [
            maybe_convert_block_hash(request.block_hashes[end // progress.units.hash - 1])
            for end in range(start or size, stop + 1, size)
        ]
        parent, extras, media, ahead = hashes.pop(0) if start else None, [], 0, []
        for at in range(start, stop, size):
            extra, media = blocks.generate_event_extra_keys(request, at, at + size, media)
            extras.append(extra)
            ahead.append(blocks.get_lookahead_token_ids(request, at + size))
        rest = size, group.id, extras, ahead if blocks.num_hash_lookahead_tokens else None
        event = blocks._build_block_stored_event(request, hashes, parent, start, stop, *rest)
        kind = self._manager.kv_cache_event_metadata[group.id]
        event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window = kind
        event.medium = MEDIUM_CPU
        return event

    def _remove(self, group: Group, keys: Iterable[bytes]) -> None:
        told = self._told[group]
        if hashes := [told.pop(key) for key in keys if key in told]:
            self.ready.append(BlockRemoved(hashes, MEDIUM_CPU, group.id))

    def _sweep(self) -> Iterator[None]:
        while True:
            for group, told in self._told.items():
                keys = [*told][::-1]  # children before their parents
                for at in range(0, len(keys), SWEEP_KEYS):
                    with survived("event"), suppress(Unavailable):
                        some = keys[at : at + SWEEP_KEYS]
                        self._remove(group, compress(some, ~self._present(group, some)))
                    yield
            yield
