"""The scheduler's half: it promises hits, and decides what the workers load and save."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

from ...errors import BadInput
from ...hit import Hit
from ...space import Space
from ..engines import around, reason, survived
from ..holds import Holds
from ..patience import Patience
from ..settings import Settings
from .engine import Adapters, identify, run_id
from .events import Events
from .groups import groups
from .messages import Done, Hello, LoadJob, Pages, SaveJob, Step
from .progress import NEVER, Progress, Units


@dataclass
class Job:
    workers: int  # that have not finished it
    hit: Hit | None = None
    blocks: list[Any] | None = None
    saved: tuple[Progress, int, int] | None = None  # from and to which token
    landed: int = 0  # workers


class Planner:
    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self._groups, role = groups(config, cache_config), config.kv_transfer_config
        self._loading, self._saving = role.is_kv_consumer, role.is_kv_producer
        unit = gcd(*(group.tokens for group in self._groups))
        self._units = Units._make([*resolve_kv_cache_block_sizes(cache_config, config), unit])
        self._client, self._config, self._settings = settings.connect(), config, settings
        self.events: Events | None = None
        self._holds = Holds(self._client, config.parallel_config.data_parallel_size)
        self._adapters = Adapters(run_id(config))
        self._spaces: list[Space] = []
        self._workers = 0
        self._requests: dict[str, Progress] = {}
        self._mambas = [group.id for group in self._groups if group.mamba]
        self._ended: list[Progress] = []
        self._jobs: dict[int, Job] = {}
        self._numbers = itertools.count()
        self._step = Step("")
        self.counts: Counter[str] = Counter()

    def meet(self, hellos: list[Hello]) -> None:
        """vLLM calls this before any request, and again when it wakes."""
        connection = self._client.connection
        if any(hello.pool != connection.header.id for hello in hellos):
            raise BadInput(
                f"some workers do not share the scheduler's pool at {connection.directory.path}; "
                "kvstore needs all TP and PP ranks of an engine on one node"
            )
        self._spaces = [*dict.fromkeys(space for hello in hellos for space in hello.spaces)]
        if not self._workers:
            self._identity = identify(self._config, hellos[0].facts, self._settings.weights)
        self._workers = len(hellos)

    def bind(self, manager: Any) -> None:
        self._blocks = manager.block_pool
        if self._blocks.enable_kv_cache_events:
            self.events = Events(self._settings.connect(), manager, self._groups, self._named)

        @around(manager, "reset_prefix_cache")  # it fails while any block is held
        def _(reset: Callable[[], bool]) -> bool:
            for job in self._jobs.values():
                self._step.drain |= self._free(job)
            if done := reset():
                self._identity.flushed()
                self._adapters.flushed()
                if self.events:
                    self.events.cleared()
            return done

    def weights_changing(self) -> None:
        self._identity.changing()
        self._holds.clear()

    def reset(self) -> None:
        """vLLM asks to forget the pool's pages. Others use them, so move to a new namespace."""
        self.weights_changing()
        if self._blocks.get_num_free_blocks() == self._blocks.num_gpu_blocks - 1:
            self._identity.flushed()  # it has just dropped its own, as it does when none is in use

    def adapter_changing(self, adapter: Any) -> None:
        with survived("look at an adapter"):
            self._adapters.loading(adapter)
        for progress in self._requests.values():
            if progress.salt and progress.request.lora_request.lora_name == adapter.lora_name:
                progress.salt, progress.due = None, NEVER  # it may go on with other weights

    def promise(self, request: Any, local: int) -> int | None:
        """How many tokens beyond `local` the pool will load. None while more are worth a wait."""
        name = request.request_id
        if not (progress := self._requests.get(name)):
            progress = self._requests[name] = Progress(request, self._units)
        if progress.local is None:  # its first lookup, or the first since it was preempted
            progress.salt, progress.due, progress.patience = None, NEVER, None
        progress.local = local
        with survived("lookup"):
            if request.lora_request and not progress.salt:
                progress.salt = self._adapters.salt(request.lora_request)
            if self._loading and not request.skip_reading_external_kv:
                # From the first key, so that the pool keeps a head that stays in HBM.
                tokens = progress.whole(request.num_tokens - 1)
                question = self._identity.namespace, progress.salt, tokens
                keys = partial(progress.keys, 0, tokens)
                spaces, unit = self._named(), self._units.key
                wait = progress.patience or Patience(spaces, self._settings.prefill_tokens_per_s)
                progress.patience = wait
                hit = self._holds.ask(name, question, spaces, keys, patience=wait).hit
                have = max(progress.whole(len(hit) * unit), local)
                return (
                    None
                    if wait.lasts(hit, (tokens - have) // unit, local // unit)
                    else have - local
                )
        return 0

    def admit(self, request: Any, blocks: Any, tokens: int) -> None:
        name = request.request_id
        if not (progress := self._requests.get(name)) or (local := progress.local) is None:
            return  # the second call for an asynchronous load
        hold, progress.local = self._holds.take(name), None
        if self._saving and (progress.salt or not request.lora_request):
            progress.save_from(len(hold.hit) * self._units.key if hold else 0)
        if stats := not request.num_preemptions and request.prefill_stats:
            brought = progress.brought(local, local + tokens)
            progress.tokens_from = {
                "hbm": stats.num_local_cached_tokens,
                "dram": tokens - sum(brought.values()),
                **brought,
                "other": stats.num_external_cached_tokens - tokens,
                "recompute": stats.num_computed_tokens,
            }
        self.counts.update(lookups=1, hits=tokens > 0, hit_tokens=tokens)
        if self.events and hold and hold.hit:
            self.events.offer(progress, 0, progress.whole(len(hold.hit) * self._units.key))
        if tokens and hold:
            self._load(progress, hold.hit, blocks.blocks, local, local + tokens)
        elif hold:
            hold.hit.release()

    def _load(self, progress: Progress, hit: Hit, tables: Any, local: int, end: int) -> None:
        name, keys = progress.request.request_id, end // self._units.key
        if keys < len(hit) and any(group.window for group in self._groups):
            with hit:  # vLLM takes less than was offered, which needs other windows
                hit = self._client.match(self._named(), progress.keys(0, end), name)
        targets = {}
        for group in self._groups:
            stop = end // group.tokens
            start = max(local // group.tokens, stop - group.window if group.window else 0)
            targets[group.id] = [b.block_id for b in tables[group.id][start:stop] if not b.is_null]
        ticket = hit[:keys].ticket() if keys <= len(hit) else b""  # which the workers fail to load
        self._step.loads.append(LoadJob(self._add(Job(self._workers, hit)), name, ticket, targets))

    def plan(self, output: Any) -> Step:
        step, self._step = self._step, Step("")
        step.namespace = self._identity.namespace
        state, requests = output.kv_connector_block_state, self._requests
        scheduled = output.num_scheduled_tokens
        due = [
            name
            for name in scheduled
            if (each := requests.get(name)) and len(each.request.block_hashes) >= each.due
        ]
        offers = state.boundary_state_offloads
        for name in {*due, *offers}:
            if (progress := requests.get(name)) and progress.due != NEVER:
                pages, start = progress.states(offers.get(name, ())), progress.saved
                if name in scheduled:
                    pages += progress.filled(self._groups, scheduled[name], state)
                self._save(step, pages, (progress, start, progress.saved))
        while self._ended:
            self._save(step, self._ended.pop().last_states(self._mambas, self._blocks))
        return step

    def _save(self, step: Step, pages: list[Pages], saved: Any = None) -> None:
        if held := [self._blocks.blocks[i] for each in pages for i in each.blocks]:
            self._blocks.touch(held)  # so that neither preemption nor an abort frees them
            step.saves.append(SaveJob(self._add(Job(self._workers, None, held, saved)), pages))

    def finished(self, done: Done) -> None:
        for number in done.landed:
            job = self._jobs[number]
            job.landed += 1
            if job.landed == self._workers:
                self._step.exchanges.append(number)
        for number in done.jobs:
            job = self._jobs[number]
            job.workers -= 1
            if not job.workers:
                self._free(self._jobs.pop(number))
                if job.hit is not None:
                    job.hit.release()
                if self.events and job.saved:
                    self.events.offer(*job.saved)

    def forget(self, request: Any) -> dict[str, int] | None:
        """Returns where its prompt's tokens came from."""
        self._holds.drop(request.request_id)
        progress = self._requests.pop(request.request_id, None)
        if not progress:
            return None
        with survived("hint"):
            stop = request.stop_reason
            if stop is None and request.status.name == "FINISHED_STOPPED":
                stop = request.all_token_ids[-1]
            self._client.finished(request.request_id, reason(stop), request.num_output_tokens)
        if self._mambas and progress.due != NEVER and progress.saved > request.num_prompt_tokens:
            self._ended.append(progress)
        return progress.tokens_from

    def busy(self) -> bool:
        publishing = self.events and self.events.busy()
        return bool(self._jobs or self._ended or self._step.drain or publishing)

    def will_free_blocks(self) -> bool:
        return any(b.ref_cnt == 1 for job in self._jobs.values() for b in job.blocks or ())

    def close(self) -> None:
        if self.events:
            self.events.close()
        self._client.close()

    def _named(self) -> list[Space]:
        if self._spaces[0].namespace != (namespace := self._identity.namespace):
            self._spaces = [space.renamed(namespace) for space in self._spaces]
        return self._spaces

    def _add(self, job: Job) -> int:
        self._jobs[number := next(self._numbers)] = job
        return number

    def _free(self, job: Job) -> bool:
        blocks, job.blocks = job.blocks, None
        self._blocks.free_blocks(reversed(blocks or ()))
        return bool(blocks)
