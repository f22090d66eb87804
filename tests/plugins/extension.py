"""Methods for vLLM's workers, which the tests call through /collective_rpc."""

import delay
import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvstore import Client

delay.seconds = 0.02


class Extension:
    @torch.inference_mode()
    def flush_kv(self):
        """So that only a load can bring the right bytes back."""
        get_kv_transfer_group().unregister_kv_caches()  # waits for saves
        for cache in self.model_runner.kv_caches:
            cache.zero_()

    @torch.inference_mode()
    def sync_params(self):
        """As a trainer's extension would. vLLM's own reload_weights fails on a CPU."""
        self.model_runner.get_model().model.embed_tokens.weight.neg_()

    def init_delay(self, seconds):
        delay.seconds = float(seconds)

    def init_lost_hits(self):
        """From now on, rank 1 cannot take the hits that it is handed."""
        if self.rank:
            Client.redeem = None
