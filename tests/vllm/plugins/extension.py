"""Methods for vLLM's workers, which the tests call through /collective_rpc."""

import time

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvstore.transfer.cpu import CpuMover

copy = CpuMover._copy


class Extension:
    @torch.inference_mode()
    def wipe(self):
        """So that only a load can bring the right bytes back."""
        get_kv_transfer_group().unregister_kv_caches()  # waits for saves
        for cache in self.model_runner.kv_caches:
            cache.zero_()

    def slow_copies(self, seconds):
        CpuMover._copy = lambda *args: (time.sleep(float(seconds)), copy(*args))
