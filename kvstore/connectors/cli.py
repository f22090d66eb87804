"""kvstore args: the flags that make an engine use the pool."""

import json
import shlex
from pathlib import Path
from typing import Any

import click

from .. import options
from ..sizes import size

size_option = click.option(
    "--size", type=size, help="Have the engine start a daemon of this size if none runs."
)


def _settings(pool: str, size: int | None) -> Any:
    return {"pool": str(Path(pool).absolute())} | ({"size": size} if size else {})


def _echo(*flags: object) -> None:
    click.echo(shlex.join(f if isinstance(f, str) else json.dumps(f) for f in flags))


@click.group()
def args() -> None:
    """Print the flags that make an engine use the pool, quoted for a shell."""


@args.command(cls=options.Command)
@options.pool_option
@size_option
@click.option(
    "--mode",
    type=click.Choice(["layerwise", "prefetch", "hicache"]),
    default="layerwise",
    show_default=True,
    help="Load during prefill, load before it, or serve HiCache as its storage.",
)
@click.option(
    "--page-size",
    type=click.IntRange(1),
    default=64,
    show_default=True,
    help="Tokens in a page. Small ones slow lookups, but some Mamba hybrids start only with 1.",
)
def sglang(pool: str, size: int | None, mode: str, page_size: int) -> None:
    """For sglang.launch_server."""
    if mode == "hicache":
        backend = {
            "backend_name": "kvstore",
            "module_path": "kvstore.connectors.sglang.storage",
            "class_name": "KVStoreStorage",
            "hicache_storage_pass_prefix_keys": True,
        }
        flags = [
            "--enable-hierarchical-cache",
            "--hicache-storage-backend=dynamic",
            "--hicache-storage-prefetch-policy=wait_complete",
            "--hicache-storage-backend-extra-config",
            backend | _settings(pool, size),
        ]
    else:
        linker = {
            "linker": "KVStoreLinker",
            "linker_module_path": "kvstore.connectors.sglang.linker",
            "linker_extra_config": _settings(pool, size),
        }
        if mode == "prefetch":
            linker |= {"load_mode": "prefetch", "prefetch_policy": "wait_complete"}
            linker["prefetch_async_lookup"] = True
        flags = [
            "--enable-unified-cache-external-linker",
            "--unified-cache-external-linker-backend=dynamic",
            "--unified-cache-external-linker-config",
            linker,
        ]
    _echo(f"--page-size={page_size}", *flags)


@args.command(cls=options.Command)
@options.pool_option
@size_option
@click.option(
    "--mode",
    type=click.Choice(["async", "layerwise"]),
    default="async",
    show_default=True,
    help="Load before prefill, beside other requests, or during it.",
)
def vllm(pool: str, size: int | None, mode: str) -> None:
    """For vllm serve."""
    extra = _settings(pool, size) | ({"layerwise": True} if mode == "layerwise" else {})
    config = {
        "kv_connector": "KVStoreConnector",
        "kv_connector_module_path": "kvstore.connectors.vllm.connector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": extra,
    }
    _echo("--kv-transfer-config", config)
