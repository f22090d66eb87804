import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError

from ..engines import DEVICE, GPU, Answer, Server, flags
from ..support import eventually

ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "0" if GPU else "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",
}
OPTIONS = f"""--device {DEVICE} --attention-backend {"triton" if GPU else "torch_native"}
    --grammar-backend none --dtype float32 --sampling-backend pytorch --cuda-graph-max-bs-decode 4
    --page-size 16 --max-total-tokens 4096 --chunked-prefill-size 512 --skip-server-warmup
    --skip-tokenizer-init --enable-metrics --admin-api-key test"""
HICACHE = """--hicache-ratio 2 --hicache-io-backend direct --hicache-mem-layout layer_first
    --hicache-write-policy write_through"""


class Aborted(Exception):
    pass


class SGLang(Server):
    READY = "/model_info"

    def __init__(
        self,
        model,
        node,
        folder,
        *options,
        mode="layerwise",
        ranks=1,
        size=None,
        python=sys.executable,
    ):
        sized = ["--size", size] if size else []
        ours = flags("sglang", node.path, "--mode", mode, *sized) if mode else []
        theirs = (OPTIONS + " " + HICACHE * (mode == "hicache")).split()
        launcher = Path(__file__).with_name("serve.py")
        cores = sorted(os.sched_getaffinity(0)) * ranks
        binding = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, cores[:ranks]))}
        ninja = {"PATH": f"{Path(python).parent}:{os.environ['PATH']}"}
        super().__init__(
            [python, launcher, "--model-path", model, *ours, *theirs, *options],
            folder,
            ENVIRONMENT | ninja | (binding if ranks > 1 else {}),
        )

    def ask(self, tokens, new=8, **fields):
        sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True, **fields}
        began, first, info = time.perf_counter(), None, None
        with self.open("/generate", body | {"stream": True}) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    first = first or time.perf_counter()
                    info = json.loads(line[6:]).get("meta_info")
        if not info or info["finish_reason"]["type"] == "abort":
            raise Aborted
        logprobs, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
        from_pool = (info.get("cached_tokens_details") or {}).get("storage", 0)
        return Answer(tokens, logprobs, from_pool, first - began)

    def forget(self):
        """Wait for its saves, then drop and wipe its own KV."""

        def flushed():
            with suppress(HTTPError):
                return self.call("/flush_cache", {})

        eventually(flushed)
