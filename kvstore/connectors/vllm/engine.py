"""vLLM's identity: its namespace, its adapters, and the calls that change either."""

import logging
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.v1.engine.core import EngineCore

from ..checkpoint import Checkpoint
from ..engines import around, engine_version
from ..identity import FROM_FILES, Identity, digest, relevant, started

log = logging.getLogger("kvstore")

# Workers load weights by calls with such names, those of users' worker extensions included.
WRITES_WEIGHTS = re.compile(
    r"(?!get_|check_|compute_|has_|supports_|save_|init_|shutdown_).*(weight|load_model)"
    r"|apply_model|update_config"
)


def identify(config: Any, weights: str | None) -> Identity:
    model, loading, drafting = config.model_config, config.load_config, config.speculative_config
    models = [model]
    if drafting and drafting.draft_model_config not in (None, model):
        models.append(drafting.draft_model_config)
    parts = [
        *models,
        loading,
        config.cache_config,
        config.attention_config,
        model.multimodal_config,
    ]
    options = [relevant(vars(part)) for part in parts if part]
    rope = repr(getattr(model.hf_text_config, "rope_parameters", None))
    facts = [
        "vllm",
        engine_version("vllm"),
        [_plain(each) for each in options],
        [each.hf_config.to_json_string() for each in models],
        re.search("longrope|dynamic|'su'", rope) and model.max_model_len,  # these scale with it
        drafting and drafting.method,
    ]
    checkpoints = [
        Checkpoint(each.model_weights or each.model, each.revision, loading.download_dir)
        for each in models
    ]
    # A rank that joins a running server copies whatever weights the others have by then.
    joined = os.environ.get("VLLM_ELASTIC_EP_SCALE_UP_LAUNCH", "0") != "0"
    algorithm = config.cache_config.prefix_caching_hash_algo
    if not algorithm.startswith("sha256") and "PYTHONHASHSEED" not in os.environ:
        log.warning(
            "--prefix-caching-hash-algo %s is seeded anew at each start, so kvstore's pages will "
            "not survive a restart or serve other servers; use sha256, or set PYTHONHASHSEED",
            algorithm,
        )
    return Identity(
        model.model,
        digest(config.instance_id, joined and started()),
        facts,
        checkpoints if FROM_FILES.fullmatch(str(loading.load_format)) and not joined else None,
        None if joined else weights,
    )


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """A function that overrides the model's config shows in that config, and has no stable name."""
    return {name: value for name, value in options.items() if not callable(value)}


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
    if not isinstance(method, str) or WRITES_WEIGHTS.match(method):
        for planner in _planners(core):
            planner.weights_changing()
    return call(core, method, *args, **kwargs)


@around(EngineCore, "add_lora")
def _(add: Callable[..., bool], core: Any, lora_request: Any) -> bool:
    for planner in _planners(core):
        planner.adapter_changing(lora_request)
    return add(core, lora_request)
