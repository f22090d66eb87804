"""sglang.launch_server, with what it lacks on a CPU. Its workers run this file's top level too."""

import importlib.machinery
import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers.utils.import_utils

from kvstore import Cache, Client
from kvstore.connectors.engines import around

MISSING = ("torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class StandIns:
    def find_spec(self, name, path=None, target=None):
        if name in MISSING or name.split(".")[0] in MISSING:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock()

    def exec_module(self, module):
        pass


def stand_in():
    transformers.utils.import_utils.is_torchvision_available()  # remembers that it is not
    sys.meta_path.insert(0, StandIns())


def copy_layers(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def adapt_to_cpu():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
    from sglang.srt.mem_cache.pool_host import common, mha, mla
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    common._cuda_host_register = lambda *args, **kwargs: None
    mha.transfer_kv_direct = mla.transfer_kv_direct = copy_layers
    handlers.AttentionBackendRegistry.register(
        "torch_native", lambda *_: handlers.AttnForwardMethod.MLA
    )

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in "tensor", "zeros", "empty", "ones", "full":

        @around(torch, name)  # its LoRA code asks for pinned memory
        def _(make, *args, pin_memory=False, **kwargs):
            return make(*args, **kwargs)

    for name in "_run_sdpa_forward_extend", "_run_sdpa_forward_decode":

        @around(TorchNativeAttnBackend, name)  # it reads window layers by the wrong slots
        def _(attend, backend, query, output, k_cache, v_cache, slots, *args, **kwargs):
            if (kwargs.get("sliding_window_size") or 0) > 0:
                slots = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.long())
            return attend(backend, query, output, k_cache, v_cache, slots, *args, **kwargs)


def add_test_hooks():
    import delay
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.runtime_context import get_parallel

    delay.seconds = 0.02
    for owner, name in (
        (Client, "match_all"),
        (Cache, "load"),
        (Cache, "_offsets"),
        (Cache, "store"),
    ):

        @around(owner, name)  # a test names in a file the call that is to fail on rank 1
        def _(call, *args, **kwargs):
            fault = Path("fault")
            if get_parallel().tp_rank and fault.exists() and fault.read_text() == call.__name__:
                raise RuntimeError("a planted fault")
            return call(*args, **kwargs)

    @around(Scheduler, "flush_cache")  # so that only a load can bring the right bytes back
    def _(flush, scheduler, *args, **kwargs):
        if done := flush(scheduler, *args, **kwargs):
            wipe(scheduler.token_to_kv_pool_allocator.get_kvcache())
            if controller := getattr(scheduler.tree_cache, "cache_controller", None):
                wipe(controller.storage_host_pool)
        return done


@torch.inference_mode()
def wipe(pool):
    for name in "full_kv_pool", "swa_kv_pool":
        if hasattr(pool, name):
            wipe(getattr(pool, name))
    for name in "k_buffer", "v_buffer", "kv_buffer":
        for tensor in getattr(pool, name, ()):
            tensor.zero_()


if __name__ in ("__main__", "__mp_main__"):
    if not torch.cuda.is_available():
        stand_in()
        adapt_to_cpu()
    add_test_hooks()
if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
