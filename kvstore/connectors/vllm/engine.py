"""vLLM's identity: its namespace, its adapters, and the calls that change either."""

import logging
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.v1.engine.core import EngineCore

from ...errors import BadInput
from ..checkpoint import Checkpoint
from ..engines import around, engine_version
from ..identity import FROM_FILES, Identity, digest, relevant, started

log = logging.getLogger("kvstore")

# Trainers' worker extensions write weights by calls of any name, so only these are trusted.
LEAVES_WEIGHTS = re.compile(
    r"(get|check|compute|has|supports|list|report|save|init|shutdown|release|flush|notify)_"
    r"|synchronize_device|update_max_model_len|\w*profile$"
)


def check(config: Any) -> None:
    """Refuse what would give false hits, or make ranks disagree."""
    model, ranks = config.model_config, config.parallel_config
    if ranks.prefill_context_parallel_size > 1:
        raise BadInput("kvstore does not support --prefill-context-parallel-size")
    if ranks.distributed_executor_backend == "external_launcher" and ranks.world_size > 1:
        raise BadInput("kvstore does not support external_launcher: each rank schedules alone")
    # Without prefix caching, vLLM's hashes need not stand for the KV. If it can prefill in chunks,
    # the KV depends on nothing after its prefix. On a CPU it has neither for MLA.
    causal = config.scheduler_config.enable_chunked_prefill and model.is_prefix_caching_supported
    causal |= model.use_mla and config.device_config.device_type == "cpu"
    unhashed = model.multimodal_config and not model.multimodal_config.mm_processor_cache_gb
    if not config.cache_config.enable_prefix_caching and (unhashed or not causal):
        raise BadInput(
            "with these settings kvstore needs --enable-prefix-caching, which is off: "
            + ("images are not hashed" if unhashed else "a token's KV may depend on later ones")
        )


def facts(config: Any) -> str:
    """Ask a worker: building the model changes the config, and only TP=1 shows the scheduler."""
    model, drafting = config.model_config, config.speculative_config
    parts = config.load_config, config.cache_config, config.attention_config
    rope = repr(getattr(model.hf_text_config, "rope_parameters", None))
    return digest(
        [
            relevant(vars(part))
            for part in (*_models(config), *parts, model.multimodal_config)
            if part
        ],
        [each.hf_config.to_dict() for each in _models(config)],
        model.max_model_len if re.search("longrope|dynamic|'su'", rope) else None,
        drafting and drafting.method,
    )


def _models(config: Any) -> list[Any]:
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return [config.model_config, *[draft] * bool(draft)]


def run_id(config: Any) -> str:
    """Ray adds each DP rank to the id. A rank that joins later has missed the others' updates."""
    return digest(re.sub(r"(_dp\d+)+$", "", config.instance_id), _joined() and started())


def _joined() -> bool:
    return os.environ.get("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH", "0") != "0"


def identify(config: Any, facts: str, weights: str | None) -> Identity:
    loading, algorithm = config.load_config, config.cache_config.prefix_caching_hash_algo
    if not algorithm.startswith("sha256") and "PYTHONHASHSEED" not in os.environ:
        log.warning(
            "--prefix-caching-hash-algo %s is seeded anew at each start, so kvstore's pages will "
            "not survive a restart or serve other servers; use sha256, or set PYTHONHASHSEED",
            algorithm,
        )
    checkpoints = [
        Checkpoint(each.model_weights or each.model, each.revision, loading.download_dir)
        for each in _models(config)
    ]
    return Identity(
        config.model_config.model,
        run_id(config),
        ["vllm", engine_version("vllm"), facts],
        checkpoints if FROM_FILES.fullmatch(str(loading.load_format)) and not _joined() else None,
        None if _joined() else weights,
    )


class Loaded(NamedTuple):
    number: int
    changed: float  # when its files were
    flushes: int  # of HBM, before it


class Adapters:
    """vLLM's hashes have an adapter's name and path, but nothing of its weights."""

    def __init__(self, run: str) -> None:
        self._run, self._started, self._flushes = run, started(), 0
        self._loads: dict[str, Loaded] = {}
        self._fingerprints: dict[str, str | None] = {}

    def salt(self, adapter: Any) -> bytes:
        path = adapter.lora_path
        checkpoint = Checkpoint(path)
        changed = checkpoint.changed()
        if checkpoint.files and changed <= self._started:
            if path not in self._fingerprints:
                self._fingerprints[path] = checkpoint.fingerprint(self._started)
            if fingerprint := self._fingerprints[path]:
                return bytes.fromhex(fingerprint)
        # Newer files may not be what the workers have, so their pages serve this load of it alone.
        # HBM may keep an earlier load's KV until a flush, and a worker may reread changed files.
        load, flushes = self._loads.get(adapter.lora_name), self._flushes
        if load and load.changed == changed:
            flushes = min(flushes, load.flushes + 1)
        return bytes.fromhex(digest(self._run, adapter.lora_int_id, changed, load, flushes))

    def loading(self, adapter: Any) -> None:
        before = self._loads.get(adapter.lora_name)
        number, changed = (
            before.number + 1 if before else 0,
            Checkpoint(adapter.lora_path).changed(),
        )
        self._loads[adapter.lora_name] = Loaded(number, changed, self._flushes)
        self.salt(adapter)  # reads its files now, and not in a request

    def flushed(self) -> None:
        self._flushes += 1


def _planners(core: Any) -> list[Any]:
    """Those of an engine core's connectors that are ours. vLLM tells them of neither call below."""
    connector = core.scheduler.get_kv_connector() if hasattr(core, "scheduler") else None
    children = getattr(connector, "sub_connectors", [connector])
    return [each.kvstore_planner for each in children if hasattr(each, "kvstore_planner")]


@around(EngineCore, "collective_rpc")
def _(call: Callable[..., Any], core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(method, str) and LEAVES_WEIGHTS.match(method)):
        for planner in _planners(core):
            planner.weights_changing()
    return call(core, method, *args, **kwargs)


@around(EngineCore, "add_lora")
def _(add: Callable[..., bool], core: Any, lora_request: Any) -> bool:
    for planner in _planners(core):
        planner.adapter_changing(lora_request)
    return add(core, lora_request)
