"""LMCache's server, through the two adapters of its vLLM connector. Each group is a model.

On a GPU the server copies, over CUDA IPC. On a CPU the engine copies to memory that the server
shares, which is faster there.
"""

import ctypes
import math
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import lmcache
import torch
import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as mp
from lmcache.v1.multiprocess.group_view import EngineGroupInfo

from ..buffers import Slots
from ..contender import Contender, Loading, Unsupported
from ..shapes import Group
from . import HOST, POLL_S, SLACK, server

PORT, CHUNK = 5555, 256  # tokens in a chunk: its default
URL = f"tcp://{HOST}:{PORT}"
OLD = version("lmcache") == "0.5.3"  # the release for torch 2.11
BLOCKING = {"lmcache.mp.nonblocking_lookup_status": False}
Prompt = list[tuple[Any, int]]  # for each group, its tokens and how many they are


class LMCache(Contender):
    @contextmanager
    def serve(self) -> Iterator[None]:
        size = (self.capacity + SLACK) / 2**30
        command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", "--host", HOST]
        command += ["--l1-size-gb", size, "--l1-init-size-gb", math.ceil(size)]
        command += ["--eviction-policy", "LRU", "--disable-observability", "--disable-metrics"]
        shared = Path(f"/dev/shm/lmcache_l1_pool_{os.getpid()}")
        if self.device == "cpu":
            command += ["--supported-transfer-mode", "auto", "--no-l1-use-lazy"]
            command += ["--shm-name", shared.name]
        else:  # if its kernels do not link with this torch, it would quietly copy with torch
            ctypes.CDLL(str(next(Path(lmcache.__path__[0]).glob("c*_ops.*.so"))))
        try:
            with server(PORT, *command):
                yield
        finally:
            shared.unlink(missing_ok=True)

    def allocate(self, group: Group, slots: int) -> list[torch.Tensor]:
        if self.case.tokens % CHUNK or any(piece % 16 for piece in group.pieces):
            raise Unsupported(f"it takes whole chunks of {CHUNK} tokens, in aligned pieces")
        if OLD and self.device == "cpu" and len({*group.pieces}) > 1:
            raise Unsupported("on a CPU, this release takes pieces of one size")
        return [tensor[1:] for tensor in super().allocate(group, slots + 1)]  # 0 is "no block"

    def attach(self, stack: ExitStack) -> None:
        self._workers, self._schedulers, page_size = [], [], self.shape.page_size
        stack.callback(self._workers.clear)
        for g, tensors in enumerate(self.buffers.groups):
            pieces, ranks = self.shape.groups[g].pieces, mp.ParallelStrategy(False, 1, 0, 1, 1, 1)
            model = zmq.Context.instance(), f"{self.shape.name}-{g}", page_size, ranks
            self._schedulers += [mp.LMCacheMPSchedulerAdapter([URL], *model, extra_config=BLOCKING)]
            stack.callback(self._schedulers[-1].shutdown)
            self._workers += [mp.LMCacheMPWorkerAdapter(URL, *model)]
            stack.callback(self._workers[-1].shutdown)
            layers = {
                str(i): t._base.view(torch.bfloat16).view(
                    len(t) + 1, math.gcd(page_size, n // 16), -1
                )
                for i, (t, n) in enumerate(zip(tensors, pieces, strict=True))
            }
            alike = [tuple(i for i, n in enumerate(pieces) if n == size) for size in {*pieces}]
            kinds = [EngineGroupInfo(0, each, page_size) for each in sorted(alike)]
            self._workers[-1].register_kv_caches(layers, kinds)

    def keys(self, pages: int) -> Prompt:
        counts = [group.pages(pages) * self.shape.page_size for group in self.shape.groups]
        prompts = [self.random.integers(2**17, size=count) for count in counts]
        return [(p.tolist() if OLD else p.astype(">u4").tobytes(), len(p)) for p in prompts]

    def prepare(self) -> None:
        if OLD:
            mp.send_lmcache_request(self._workers[0].mq_client, mp.RequestType.CLEAR, []).result()
        else:
            self._schedulers[0].reset_cache()

    def _submit(self, load: bool, name: str, keys: Prompt, slots: Slots) -> Callable[[], object]:
        futures = []
        for g, (worker, (tokens, count)) in enumerate(zip(self._workers, keys, strict=True)):
            if OLD:
                (event := lmcache.torch_dev.Event(interprocess=True)).record()
            else:
                event = worker.create_recorded_event()
            request, op = f"{name}-{g}", mp.LoadStoreOp(tokens, [(slots[g] + 1).tolist()], 0, count)
            if load:
                worker.submit_retrieve_request(request, op, event)
                futures.append(worker.retrieve_futures[request][0])
            else:
                worker.submit_store_request(request, op, event)
                futures.append(worker.store_futures[request])

        def wait() -> None:
            for worker, future in zip(self._workers, futures, strict=True):
                future.result()
                worker.get_finished(set())

        return wait

    def store(self, keys: Prompt, slots: Slots) -> Callable[[], object]:
        return self._submit(False, uuid.uuid4().hex, keys, slots)

    @contextmanager
    def match(self, keys: Prompt) -> Iterator[Any]:
        name, found, self._loaded = uuid.uuid4().hex, [], False
        asked = [(each, f"{name}-{g}", keys[g][0]) for g, each in enumerate(self._schedulers)]
        for scheduler, request, tokens in asked:
            scheduler.maybe_submit_lookup_request(request, tokens)
        for scheduler, request, _ in asked:
            while (count := scheduler.check_lookup_result(request)) is None:
                time.sleep(POLL_S)
            found.append(count)
        yield (name, keys) if found == [count for _, count in keys] else None
        for (scheduler, request, tokens), count in zip(asked, found, strict=True):
            if count and not self._loaded:  # a load ends the lease itself
                scheduler.free_lookup_locks(tokens, 0, count, request)
            scheduler.end_session(request)
            scheduler.cleanup_lookup_result(request)

    def load(self, hit: tuple[str, Prompt], slots: Slots) -> Loading:
        self._loaded = True
        return Loading(self._submit(True, *hit, slots))
