"""vLLM's identity: its namespace, its adapters, and the calls that change either."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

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


class Adapters:
    """vLLM's hashes have an adapter's name and path, but nothing of its weights."""

    def __init__(self, run: str) -> None:
        self._run, self._started, self._flushes = run, started(), 0
        self._loads: Counter[str] = Counter()
        self._fingerprints: dict[str, str | None] = {}

    def salt(self, adapter: Any) -> bytes:
        """Files that are newer than the engine may not be what it has loaded. Their pages last
        only until the files change, the adapter is loaded again or vLLM drops its own KV."""
        path = adapter.lora_path
        checkpoint = Checkpoint(path)
        changed = checkpoint.changed()
        if checkpoint.files and changed <= self._started:
            if path not in self._fingerprints:
                self._fingerprints[path] = checkpoint.fingerprint(self._started)
            if fingerprint := self._fingerprints[path]:
                return bytes.fromhex(fingerprint)
        loads = self._loads[adapter.lora_name]
        return bytes.fromhex(digest(self._run, adapter.lora_int_id, changed, loads, self._flushes))

    def loaded(self, name: str) -> None:
        self._loads[name] += 1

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
