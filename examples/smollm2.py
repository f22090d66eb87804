"""A real model's KV outlives its process.

Start a daemon, then run this twice. The first run computes the prompt and stores its KV. The
second loads it, and generates the same tokens sooner.

    kvstore-server --size 1GiB &
    python examples/smollm2.py
    python examples/smollm2.py
"""

import time
from pathlib import Path

import click
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvstore

MODEL, PAGE_SIZE, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 16


@click.command(help=__doc__)
@click.option("--pool", default="/dev/shm/kvstore", show_default=True)
@click.option("--lines", default=150, show_default=True, help="The prompt's length.")
@torch.inference_mode()
def main(pool: str, lines: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    config, revision = model.config, Path(hf_hub_download(MODEL, "config.json")).parent.name
    text = "".join(f"Crate {i} holds {7 * i % 90 + 10} apples.\n" for i in range(lines))
    prompt = tokenizer(text + "To sum up, the crates", return_tensors="pt").input_ids.to(device)

    # The last token is always computed: its logits choose the first new one.
    keys = kvstore.page_keys(prompt[0, :-1], PAGE_SIZE)
    slots = range(len(keys))
    # transformers keeps K and V as [1, heads, tokens, dim]. A view makes dimension 0 the page.
    shape = (config.num_hidden_layers, 2, 1, config.num_key_value_heads)
    kv = torch.zeros(*shape, len(keys) * PAGE_SIZE, config.head_dim, device=device)
    layers = list(kv.unflatten(4, (len(keys), PAGE_SIZE)).movedim(4, 1))

    with kvstore.Cache(layers, f"{MODEL}@{revision}", pool) as cache:
        began, past = time.perf_counter(), DynamicCache()
        with cache.match(keys) as hit:
            loaded = len(hit) * PAGE_SIZE
            load = cache.load(hit, slots[: len(hit)])
        for i, (k, v) in enumerate(kv):
            load.wait_layer(i)
            past.update(k[:, :, :loaded], v[:, :, :loaded], i)

        tokens, ahead = [], prompt[:, loaded:]
        for _ in range(NEW_TOKENS):
            ahead = model(ahead, past_key_values=past, logits_to_keep=1).logits.argmax(-1)
            tokens.append(ahead.item())
            if len(tokens) == 1:
                first_token_s = time.perf_counter() - began

        for (k, v), layer in zip(kv, past.layers, strict=True):
            k[:], v[:] = layer.keys[:, :, : k.shape[2]], layer.values[:, :, : v.shape[2]]
        cache.store(keys, slots).wait()

    print(f"loaded {loaded} of {prompt.shape[1]} prompt tokens from the pool")
    print(f"first token after {first_token_s:.3f} s")
    print(f"generated {tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    main()
