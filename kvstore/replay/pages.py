"""A model's page sizes, from its Hugging Face config.json."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..errors import BadInput
from .profile import Count, Profile, read_small

KV_BYTES = {"fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}
SCALED, SCALE_BYTES = 128, 4  # DSA keeps a float32 scale for every 128 fp8 values


class _Config(msgspec.Struct):
    model_type: str = "model"
    dtype: str | None = None
    torch_dtype: str | None = None
    text_config: "_Config | None" = None
    num_hidden_layers: Count | None = None
    layer_types: list[str] | None = None
    hidden_size: Count | None = None
    num_attention_heads: Count | None = None
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    kv_lora_rank: Count | None = None
    qk_rope_head_dim: Count | None = None
    index_head_dim: Count | None = None


def with_pages_of(path: Path, kv_dtype: str | None, base: Profile) -> Profile:
    file = path / "config.json" if path.is_dir() else path
    try:
        return msgspec.convert(msgspec.to_builtins(_derived(file, kv_dtype, base)), Profile)
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"{file}: {error}") from None


def _derived(file: Path, kv_dtype: str | None, base: Profile) -> Profile:
    outer = msgspec.json.decode(read_small(file), type=_Config)
    c = outer.text_config or outer
    dtype = kv_dtype or c.dtype or c.torch_dtype or outer.dtype or outer.torch_dtype
    if not (width := KV_BYTES.get(dtype or "")):
        raise ValueError(f"its dtype is {dtype!r}; give --kv-dtype")
    if not (c.num_hidden_layers and c.num_attention_heads and c.hidden_size):
        raise ValueError("it needs num_hidden_layers, num_attention_heads and hidden_size")
    stateful = (kind.startswith(("linear", "mamba", "conv")) for kind in c.layer_types or ())
    layers = c.num_hidden_layers - sum(stateful)
    if not c.kv_lora_rank:
        shards = c.num_key_value_heads or c.num_attention_heads
        size = read = 2 * shards * (c.head_dim or c.hidden_size // c.num_attention_heads) * width
    else:
        shards, rope = 1, c.qk_rope_head_dim or 0
        size = read = (c.kv_lora_rank + rope) * width
        if c.index_head_dim:  # DSA: the indexer is always fp8, and rope never is
            read = _in_fp8(c.index_head_dim)
            size = read + (_in_fp8(c.kv_lora_rank) + 2 * rope if width == 1 else size)
    return replace(
        base,
        name=f"{c.model_type}, KV in {dtype}",
        layers=layers,
        kv_bytes_per_token=layers * size,
        kv_shards=shards,
        decode_bytes_per_token=layers * read,
    )


def _in_fp8(values: int) -> int:
    return values + values // SCALED * SCALE_BYTES
