"""PegaFlow's server, called as its vLLM connector calls it. Each group is an instance."""

import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.request import ProxyHandler, build_opener

import torch
from pegaflow import EngineRpcClient, PyLoadState, QueryReady
from pegaflow._bin_utils import binary_env, find_binary
from pegaflow.ipc_wrapper import CudaIPCWrapper

from ..buffers import Slots
from ..contender import Contender, Loading
from ..shapes import Group
from . import HOST, POLL_S, SLACK, server

PORT, HTTP_PORT = 50055, 9091
RANK = GPU = 0
Keys = list[list[bytes]]  # for each group


def _ok(reply: tuple[bool, str]) -> None:
    if not reply[0]:
        raise RuntimeError(f"PegaFlow refused: {reply[1]}")


class PegaFlow(Contender):
    """A tensor for each piece, as kvstore has. The kernel is its faster way to copy those."""

    BACKEND = "kernel"

    @contextmanager
    def serve(self) -> Iterator[None]:
        command = [find_binary("pegaflow-server-py"), "--addr", f"{HOST}:{PORT}"]
        command += ["--http-addr", f"{HOST}:{HTTP_PORT}", "--pool-size", self.capacity + SLACK]
        with server(PORT, *command, "--devices", GPU, "--log-level", "warn", env=binary_env()):
            yield

    def registered(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return tensors

    def attach(self, stack: ExitStack) -> None:
        self._client, self._instances = EngineRpcClient(f"http://{HOST}:{PORT}"), {}
        stack.callback(torch.cuda.ipc_collect)
        for tensors in map(self.registered, self.buffers.groups):
            name, layers = uuid.uuid4().hex, [f"layer.{i}" for i in range(len(tensors))]
            reply = self._client.register_context_batch(
                *(name, name, RANK, RANK, 1, 1, GPU, layers),
                [pickle.dumps(CudaIPCWrapper(tensor)) for tensor in tensors],
                [len(tensor) for tensor in tensors],
                [tensor.shape[1] for tensor in tensors],
                [0] * len(tensors),  # no stride from K to V:
                [1] * len(tensors),  # one segment
                self.BACKEND,
                len(tensors) > 1,  # all layers of a page together in its pool
            )
            _ok(reply)
            stack.callback(self._client.unregister_context, name)
            self._instances[name] = layers

    def keys(self, pages: int) -> Keys:
        names = [key.tobytes() for key in super().keys(pages)]
        return [names[-group.pages(pages) :] for group in self.shape.groups]

    def prepare(self) -> None:
        url = f"http://{HOST}:{HTTP_PORT}/cache/memory/cleanup"
        build_opener(ProxyHandler({})).open(url, b"").close()

    def store(self, keys: Keys, slots: Slots) -> Callable[[], object]:
        for (name, layers), hashes, each in zip(self._instances.items(), keys, slots, strict=True):
            blocks = each.tolist()
            saves = [(layer, blocks, hashes) for layer in layers]
            _ok(self._client.save(name, RANK, RANK, GPU, saves))
        return int

    @contextmanager
    def match(self, keys: Keys) -> Iterator[Any]:
        leases, whole = {}, True
        for name, hashes in zip(self._instances, keys, strict=True):
            request = uuid.uuid4().hex
            while not isinstance(
                found := self._client.query_prefetch(name, hashes, request), QueryReady
            ):
                time.sleep(POLL_S)
            leases[name], whole = found.lease, whole and found.num_hit_blocks == len(hashes)
        yield leases if whole else None
        for lease in filter(None, leases.values()):
            self._client.release(lease)

    def load(self, hit: dict[str, bytes], slots: Slots) -> Loading:
        states = [PyLoadState() for _ in slots]
        for (name, layers), each, state in zip(self._instances.items(), slots, states, strict=True):
            loads = [(hit.pop(name), [each.tolist()])]  # a load ends the lease itself
            _ok(self._client.load(name, RANK, GPU, state.shm_name(), [layers], loads))

        def wait() -> None:
            for state in states:
                while not state.is_ready():
                    time.sleep(POLL_S)
                _ok((state.get_state() > 0, f"a load ended in state {state.get_state()}"))

        return Loading(wait)


class PegaFlowBlocks(PegaFlow):
    """All layers of a slot in one block on the GPU, as its connector asks of vLLM, sent by DMA."""

    BACKEND = "direct"

    def allocate(self, group: Group, slots: int) -> list[torch.Tensor]:
        blocks = torch.empty(slots, sum(group.pieces), dtype=torch.uint8, device=self.device)
        return [*blocks.split(group.pieces, dim=1)]

    def registered(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        first = tensors[0]
        return [first.as_strided((len(first), sum(t.shape[1] for t in tensors)), first.stride())]
