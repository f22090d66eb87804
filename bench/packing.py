"""How many more pages of real models' KV a pool holds when they are packed.

Every page goes through the store and load kernels, and must come back exact or be flagged. A
flagged page counts at its raw size. Without a GPU the kernels run in Triton's interpreter.
"""

import argparse
import inspect
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pydoc_data.topics import topics

import click
import torch

from kvstore.space import room_of

from .common import Row

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TEXTS = topics["specialnames"], inspect.getsource(argparse)  # prose and code
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Tokens a page, and a layer's pieces from K and V of [pages, tokens, heads, channels].
SHAPES = {
    "16 tokens": (16, lambda k, v: (k, v)),
    "32 tokens of one head": (32, lambda k, v: (k[:, :, 0], v[:, :, 0])),
    "16 tokens, K and V in turn": (16, lambda k, v: (torch.cat([k, v], 3).transpose(1, 2),)),
    "64 tokens": (64, lambda k, v: (k, v)),
}


def real_kv(name: str, tokens: int) -> list[list[torch.Tensor]]:
    """Each layer's K and V, as [tokens, heads, channels], for one prompt after the other."""
    from transformers import AutoModel, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)(TEXTS, truncation=True, max_length=tokens).input_ids
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32  # bf16 is slow on most CPUs
    model = AutoModel.from_pretrained(name, dtype=dtype).to(DEVICE)
    with torch.no_grad():
        cache = model(torch.tensor(ids, device=DEVICE), use_cache=True).past_key_values
    return [
        [t.transpose(1, 2).flatten(0, 1).bfloat16() for t in (layer.keys, layer.values)]
        for layer in cache.layers
    ]


def measure(name: str, tokens: int) -> list[Row]:
    os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))  # read when Triton is imported
    from tests.packed import round_trip

    kv, rows = real_kv(name, tokens // 64 * 64), []
    for shape, (size, pieces) in SHAPES.items():
        paged = [pieces(*(t.unflatten(0, (-1, size)) for t in layer)) for layer in kv]
        layers = [tuple(t.contiguous() for t in layer) for layer in paged]
        pages, overflow = round_trip(layers)
        sizes = [t[0].nbytes for layer in layers for t in layer]
        room = torch.where(overflow, sum(sizes), room_of(pages.shape[1]))
        detail = (
            f"{len(sizes)} pieces of {sizes[0] / 1024:g} KiB; "
            f"{overflow.sum()} of {len(pages)} pages overflowed"
        )
        ratio = len(pages) * sum(sizes) / int(room.sum())
        rows.append(Row(f"{name.split('/')[-1]}, {shape}: packed / raw pages", detail, ratio, 1.28))
    return rows


@click.option("--model", "models", multiple=True, default=MODELS, help="A hub name or a folder.")
@click.option("--tokens", type=click.IntRange(64, 8192), default=1024, help="In each of 2 prompts.")
def run(models: tuple[str, ...] = MODELS, tokens: int = 1024) -> Iterator[Row]:
    # In a new process, as another benchmark may have imported Triton without the interpreter.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        for name in models:
            yield from process.submit(measure, name, tokens).result()
