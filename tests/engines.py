"""Real engines, on a GPU if there is one, and tiny seeded models for them."""

import json
import os
import random
import shlex
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psutil
import torch
import transformers
from safetensors.torch import save_file

from kvstore import Client

from .support import ROOT, eventually, run

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 512
PLUGINS = ROOT / "tests" / "plugins"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPU = DEVICE == "cuda"
QUIET = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TRITON_F32_DEFAULT": "ieee",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(PLUGINS), os.environ.get("PYTHONPATH")])),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
MODELS = {
    "llama": ("LlamaConfig", {}),
    "gemma2": (
        "Gemma2Config",
        {"head_dim": 32, "sliding_window": 64, "hidden_act": "gelu_pytorch_tanh"},
    ),
    "gemma3": (
        "Gemma3TextConfig",
        {
            "head_dim": 32,
            "sliding_window": 64,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "qwen3.5": (
        "Qwen3_5TextConfig",
        {
            "hidden_size": 256,
            "head_dim": 128,
            "layer_types": ["linear_attention"] * 3 + ["full_attention"],
            "full_attention_interval": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "dtype": "bfloat16",
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.25,
            },
        },
    ),
    "mla": (
        "DeepseekV3Config",
        {
            "num_key_value_heads": 4,
            "first_k_dense_replace": 4,
            "moe_layer_freq": 1,
            "q_lora_rank": 64,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 1024,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
        },
    ),
}


def tiny(kind, path, seed=0, **changes):
    name, options = MODELS[kind]
    torch.manual_seed(seed)
    config = getattr(transformers, name)(**TINY | options | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return str(path)


def adapter(path, seed):
    """A LoRA adapter for the tiny Llama, which changes its values."""
    path.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{i}.self_attn.{name}.lora_{half}.weight": torch.randn(shape)
        / 9
        for i in range(4)
        for name, width in (("q_proj", 128), ("k_proj", 64), ("v_proj", 64))
        for half, shape in (("A", (8, 128)), ("B", (width, 8)))
    }
    save_file(weights, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "bias": "none"}
    config["target_modules"] = ["q_proj", "k_proj", "v_proj"]
    (path / "adapter_config.json").write_text(json.dumps(config))
    return str(path)


def prompt(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def long_prompt(length):
    lines = (f"Crate {i} in the warehouse holds {i * 7 % 31} copper bolts." for i in range(length))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    return tokenizer(" ".join(list(lines)[: length // 8])).input_ids[:length]


def flags(engine, pool, *options):
    """What a user gets from kvstore args."""
    return shlex.split(run("kvstore", "args", engine, "--pool", pool, *options, check=True).stdout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def flush(node):
    with Client(node.path, timeout=20) as client:
        client.flush()


def counts(node):
    return node.status().namespaces[-1].counts


def settled(node, pages):
    """Wait until the pool has at least that many pages, and no copy is under way."""
    eventually(lambda: (now := node.status()).pages >= pages and not now.leased_pages)
    return node.status()


def zero_the_pool(node):
    """The control: every hit now loads zeros."""
    arena = np.memmap(node.path / "kvstore.arena", np.uint8, "r+")
    arena[:] = 0


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    from_pool: int
    seconds: float

    def equals(self, other, within=2e-3):
        return self.tokens == other.tokens and np.allclose(self.logprobs, other.logprobs, 0, within)


class Server:
    """An engine in a process group of its own. Subclasses give `READY`, `ask` and `forget`."""

    def __init__(self, command, folder, env):
        self.port = free_port()
        self.log = folder / f"server-{self.port}.log"
        self._command, self._env = command, env
        self.headers = {"Content-Type": "application/json", "Authorization": "Bearer test"}

    def __enter__(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, self._command), "--host", "127.0.0.1", "--port", str(self.port)],
                cwd=self.log.parent,
                env=os.environ | QUIET | self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            eventually(self._ready, 400)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        """Kill it. The process that frees its shared memory gets a moment to do so."""
        with suppress(psutil.NoSuchProcess):
            family = [root := psutil.Process(self.process.pid), *root.children(recursive=True)]
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    if "resource_tracker" not in " ".join(each.cmdline()):
                        each.kill()
            time.sleep(0.5)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _ready(self):
        assert self.process.poll() is None, self.log.read_text()[-6000:]
        time.sleep(0.2)
        with suppress(OSError):
            return self.call(self.READY) is not None

    def open(self, path, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            None if body is None else json.dumps(body).encode(),
            self.headers,
        )
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=150
        )

    def call(self, path, body=None):
        with self.open(path, body) as reply:
            return reply.read().decode()

    def metric(self, name):
        lines = self.call("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def round_trip(server, tokens, **fields):
    """The answers when computed and when loaded."""
    cold = server.ask(tokens, **fields)
    server.forget()
    return cold, server.ask(tokens, **fields)


def check_hits_are_exact_and_zeros_are_not(server, node):
    tokens = prompt(0, 680)
    cold, warm = round_trip(server, tokens)
    assert (cold.from_pool, warm.from_pool) == (0, 672) and warm.equals(cold)
    server.forget()
    zero_the_pool(node)
    wrong = server.ask(tokens)
    assert wrong.from_pool == 672 and not wrong.equals(cold)
    server.forget()
    flush(node)


def check_a_stall_costs_one_wait_and_restarts_cost_no_token(server, node):
    prompts = [prompt(seed, 100) for seed in range(30, 34)]
    cold, hits, done = [server.ask(each, 2) for each in prompts], [], threading.Event()

    def ask(number):
        answer = server.ask(prompts[number], 2)
        assert answer.equals(cold[number])
        return answer

    server.forget()
    before = node.status().lookups
    node.daemon.send_signal(signal.SIGSTOP)
    try:
        stalled = [ask(number) for number in range(4)]
    finally:
        node.daemon.send_signal(signal.SIGCONT)
    print("first tokens beside a stalled daemon:", [f"{each.seconds:.2f} s" for each in stalled])
    eventually(lambda: node.status().lookups > before)
    assert node.status().lookups == before + 1  # a lookup that is not sent is not waited for

    def traffic():
        while not done.is_set():
            server.forget()
            hits.extend(each for each in threads.map(ask, range(4)) if each.from_pool)

    with ThreadPoolExecutor(3) as threads:
        running = threads.submit(traffic)
        try:
            for _ in range(2):
                eventually(lambda: running.done() or node.status().leased_pages, 60)
                node.kill()
                node.start("64MiB")
            seen = len(hits) + 4  # more than the round that is under way can give
            eventually(lambda: running.done() or len(hits) > seen, 60)
        finally:
            done.set()
        running.result()


def check_the_pool_answers_as_hbm_does(server, node):
    """For bf16, in which a hit and a computed prefix differ by more than their rounding."""
    tokens = prompt(5, 1100)
    server.ask(tokens)
    hbm = server.ask(tokens)
    server.forget()
    server.ask(prompt(9, 700))  # takes the slots that the first prompt had
    assert (warm := server.ask(tokens)).from_pool >= 512 and warm.equals(hbm)
    server.forget()
    zero_the_pool(node)
    assert not server.ask(tokens).equals(hbm)
    answers, first = [], prompt(1, 200)
    for forgetting in False, True:  # a next turn, after many generated tokens
        server.forget()
        flush(node)
        second = [*first, *server.ask(first, 600).tokens, *prompt(2, 60)]
        if forgetting:
            server.forget()
        answers.append(server.ask(second))
    assert answers[1].from_pool > 200 and answers[1].equals(answers[0])
