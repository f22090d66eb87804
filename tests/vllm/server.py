import json
import sys
import time

from ..engines import GPU, Answer, Server, flags

ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # any value lets DP ranks share a NUMA node
}
ENVIRONMENT = ({} if GPU else ON_CPU) | {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_LOG_STATS_INTERVAL": "1",
}
OPTIONS = """--dtype float32 --max-model-len 2048
    --block-size 32 --kv-cache-memory-bytes 200000000 --skip-tokenizer-init --served-model-name m
    --worker-extension-cls extension.Extension """ + (
    "--attention-backend TRITON_ATTN "
    '-cc {"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY","custom_ops":["none"]}'
    if GPU
    else '--enforce-eager -cc {"custom_ops":["none"]}'
)


def config(pool, mode="async"):
    """That of kvstore args, under vLLM's default policy: a failed load would fail its request."""
    printed = json.loads(flags("vllm", pool, "--mode", mode)[1])
    del printed["kv_load_failure_policy"]
    return printed


class VLLM(Server):
    READY = "/health"

    def __init__(self, model, connector, folder, *options):
        command = (
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            model,
            *OPTIONS.split(),
        )
        super().__init__(
            [*command, "--kv-transfer-config", json.dumps(connector), *options],
            folder,
            ENVIRONMENT,
        )

    def ask(self, tokens, new=8, **fields):
        body = {"model": "m", "prompt": tokens, "max_tokens": new, "temperature": 0, "logprobs": 0}
        body |= {"ignore_eos": True, "stream": True, "return_tokens_as_token_ids": True, **fields}
        began, first, ids, logprobs = time.perf_counter(), None, [], []
        with self.open("/v1/completions", body) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    first, chunk = first or time.perf_counter(), json.loads(line[6:])
                    part = chunk["choices"][0]["logprobs"]
                    ids += [int(token.partition(":")[2]) for token in part["tokens"]]
                    logprobs += part["token_logprobs"]
        self.sources = sources = chunk["kv_transfer_params"]["kvstore_tokens_from"]
        assert sum(sources.values()) == len(tokens) and len(ids) == new
        return Answer(ids, logprobs, sources["dram"], first - began)

    def rpc(self, method, *args, **kwargs):
        return self.call("/collective_rpc", {"method": method, "args": args, "kwargs": kwargs})

    def forget(self):
        """Wait for its saves, then drop and wipe its own KV."""
        self.rpc("flush_kv")
        assert json.loads(self.call("/reset_prefix_cache", {}))["success"]
