"""The namespace of a running engine: what decides its KV, through weight updates too."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

import psutil
import torch

from .checkpoint import Checkpoint

log = logging.getLogger("kvstore")

# The options and environment variables whose names say that they change the KV's bytes. One too
# many here costs only the sharing between servers that differ in it.
OPTIONS = re.compile(
    r"dtype|quant|rope|indexer|(?<!gpu_blocks)_override|revision|load_format|loader_extra"
    r"|model_impl|config_(format|path|parser)|attention_backend|loop|replay|engram|sliding_window"
    r"|mm_process(or)?_(config|kwargs)|video_pruning|media_io|interpolation|weight_version$"
    r"|^(model|model_path|model_weights|convert|runner|is_embedding|context_length)$"
    r"|speculative_(algorithm|draft_model)|dllm_algorithm|forward_hooks|^kt_[wm]"
)
VARIABLES = re.compile(
    r"(SGLANG|VLLM)_.*(KV.*(LAYOUT|SCALE|DTYPE)|FP[48]|QUANT|ROPE|SHUFFLE|UE8M0|INDEXER|INDEX_K"
    r"|USE_AITER)"
)
# The formats in which an engine reads the files that its model's name leads to.
FROM_FILES = re.compile(
    r"auto|hf|pt|npcache|gguf|mistral|layered|bitsandbytes|(fast)?safetensors|instanttensor"
    r"|(pre)?sharded(_state)?|runai_streamer(_sharded)?"
)


def started() -> float:
    """A time before the engine read any weights."""
    return psutil.Process().create_time()


def digest(*facts: object) -> str:
    def text(value: object) -> object:
        if isinstance(value, set | frozenset):
            return sorted(map(str, value))
        return re.sub(r" at 0x\w+", "", repr(value))  # such as a function that changes a config

    return sha256(json.dumps(facts, default=text).encode()).hexdigest()


def relevant(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Those of an engine's options, and of its environment, that decide its KV."""
    found = [item for item in options.items() if OPTIONS.search(item[0])]
    return sorted(found + [item for item in os.environ.items() if VARIABLES.match(item[0])])


class Identity:
    """Weights that files do not identify get a namespace that only this run knows.

    run: is the same on all ranks of one launch, and never again. They all make the same calls.
    checkpoints: all that the engine has loaded, or None if it did not load from files.
    name: the user's name for the weights, which stands in for a missing fingerprint.
    """

    def __init__(
        self,
        model: str,
        run: str,
        facts: object,
        checkpoints: Iterable[Checkpoint] | None,
        name: str | None,
    ) -> None:
        self._run, self._model = run, "".join(filter(str.isprintable, model))[-200:]
        prints = [each.fingerprint(started()) for each in checkpoints or ()]
        if not name and not (prints and all(prints)):
            name = run
            log.warning(
                "kvstore cannot tell which weights %s has: they did not come from local files, or "
                "those changed after the engine started. Its pages serve this run alone; to share "
                'them, restart or name the weights with the "weights" setting',
                self._model,
            )
        self._before = digest(facts, bool(torch.version.hip), prints, name)
        self._move(self._before, mixed=False)

    def changing(self) -> None:
        """The weights are about to change. The engine may keep KV of the old ones for a while."""
        if not self._mixed:
            log.info("kvstore: the weights may be changing, so the pool's pages no longer apply")
        self._before = self._weights
        self._move(digest(self._weights, self._run), mixed=True)

    def changed_to(self, version: str, checkpoint: Checkpoint, loaded_after: float) -> None:
        """The last change came from files. Servers that made the same ones can share pages."""
        if fingerprint := checkpoint.fingerprint(loaded_after):
            self._move(digest(self._before, version, fingerprint), mixed=True)

    def flushed(self) -> None:
        """The engine has dropped all its own KV."""
        if self._mixed:
            self._move(self._weights, mixed=False)

    def _move(self, weights: str, mixed: bool) -> None:
        self._weights, self._mixed = weights, mixed
        self.namespace = f"{self._model}@{digest(weights, mixed and self._run)[:32]}"
        if not mixed:
            log.info("kvstore namespace: %s", self.namespace)
