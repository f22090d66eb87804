"""What the linker and the storage backend both need of SGLang: its identity, ranks and keys."""

import os
import secrets
import time
from binascii import a2b_hex
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from ...keys import KEY_BYTES, Keys
from ..checkpoint import Checkpoint
from ..engines import around, engine_version
from ..identity import FROM_FILES, Identity, relevant

SIDE_FILES = "quantization_param_path", "modelopt_checkpoint_restore_path", "decrypted_config_file"
_identity: Identity | None = None


def pack(keys: Sequence[str]) -> Keys:
    return Keys(memoryview(a2b_hex("".join(keys))), bytes([KEY_BYTES]) * len(keys))


def shard(replicated: bool) -> object:
    """Which part of a pool's state this rank holds."""
    ranks = context.get_parallel()
    layers = ranks.pp_size > 1 and os.environ.get("SGLANG_PP_LAYER_PARTITION")
    stage: tuple[object, ...] = ranks.pp_rank, ranks.pp_size, layers
    if not replicated or _spread_over_cp():
        stage += ranks.attn_cp_rank, ranks.attn_cp_size
    return stage if replicated else (*stage, ranks.attn_tp_rank, ranks.attn_tp_size)


def copies() -> int:
    """How many neighbouring ranks hold the same replicated pages."""
    ranks = context.get_parallel()
    return int(ranks.attn_tp_size * (1 if _spread_over_cp() else ranks.attn_cp_size))


def split(replicated: bool) -> tuple[int, int]:
    """This rank among those that hold the same pages and, being on one node, share a pool."""
    ranks = context.get_parallel()
    on_node = max(ranks.tp_size * ranks.pp_size // ranks.nnodes, 1)
    first = ranks.tp_rank // copies() * copies()
    local = [r for r in range(first, first + copies()) if r // on_node == ranks.tp_rank // on_node]
    return (local.index(ranks.tp_rank), len(local)) if replicated else (0, 1)


def _spread_over_cp() -> bool:
    ranks = context.get_parallel()
    return bool(
        ranks.cp_kv_layout or ranks.enable_dsa_cache_layer_split or ranks.enable_kv_cache_sharding
    )


def identity(weights: str | None) -> Identity:
    """It lasts as long as the process, since a connector may be detached during an update."""
    global _identity
    _identity = _identity or _identify(weights)
    return _identity


def _identify(weights: str | None) -> Identity:
    args = context.get_context().resolved_server_args_dict()
    downloads, drafted = args["download_dir"], args["speculative_draft_model_path"]
    checkpoints = [Checkpoint(args["model_path"], args["revision"], downloads)]
    if drafted:
        checkpoints.append(Checkpoint(drafted, args["speculative_draft_model_revision"], downloads))
    checkpoints += [Checkpoint(args[name]) for name in SIDE_FILES if args[name]]
    # A key has an adapter's name and path. One that is loaded later gets a random id as well.
    checkpoints += [Checkpoint(each.lora_path) for each in context.get_lora().lora_paths or ()]
    # A backend that was first attached to a running server has missed any weight update.
    watched = context.get_server_args().hicache_storage_backend == "dynamic"
    watched |= args["enable_unified_cache_external_linker"]
    from_files = FROM_FILES.fullmatch(args["load_format"]) and args["weight_cache_mode"] != "client"
    result = Identity(
        args["model_path"],
        os.environ.get("SGLANG_RUN_ID") or secrets.token_hex(),
        ["sglang", engine_version("sglang"), args["device"], relevant(args)],
        checkpoints if watched and from_files else None,
        weights,
    )
    _follow_updates(result)
    return result


def _follow_updates(identity: Identity) -> None:
    """These methods are looked up at each call, unlike the handlers that call them."""
    began = 0.0
    kind = ""

    @around(SchedulerWeightUpdaterManager, "_weight_update_error")  # an update's first step
    def _(check: Callable[..., Any], manager: Any, op: str, *args: Any, **kwargs: Any) -> Any:
        nonlocal began, kind
        if not (refusal := check(manager, op, *args, **kwargs)):
            began, kind = time.time(), op
            identity.changing()
        return refusal

    @around(SchedulerWeightUpdaterManager, "record_weight_version_after_update")
    def _(record: Callable[..., None], manager: Any, version: str | None) -> None:
        nonlocal kind
        if not kind:  # a later part of one update, or a platform's own way
            identity.changing()
        from_disk, kind = kind == "update_weights_from_disk", "recording"
        record(manager, version)
        kind = ""
        model = context.get_model()
        if from_disk and version is not None and FROM_FILES.fullmatch(model.load_format or "auto"):
            checkpoint = Checkpoint(model.model_path, model.revision, model.download_dir)
            identity.changed_to(version, checkpoint, began)

    @around(Scheduler, "record_weight_version_change")
    def _(record: Callable[..., None], scheduler: Any, new_version: str | None) -> None:
        if kind != "recording":  # a version alone: the weights were written from outside
            identity.changing()
        record(scheduler, new_version)

    @around(UnifiedRadixCache, "reset")
    def _(reset: Callable[..., None], tree: Any) -> None:
        reset(tree)
        identity.flushed()
