"""From a run's records to its figures, and whether it is an operating point."""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from itertools import pairwise
from typing import Literal

import numpy as np

from .player import Player
from .results import FAILURES, Record, Run, Scenario, Spread, Targets
from .traces import percentiles

MAX_OVERFLOWS = 0.01  # of the requests: beyond that, the workload is another one
RISE, ENOUGH = 1.5, 10  # unstable: each third of the window has this much more TTFT; its requests
CLIENT_LAG_S, CLIENT_SHARE = 0.01, 0.1  # the client is the limit beyond both; the share is of TTFT


class Limit(Enum):
    CACHE = "cache capacity (evicted prefixes are computed again)"
    PREFILL = "prefill compute"
    DECODE = "HBM bandwidth in decode"
    HBM = "HBM for running requests"
    LINK = "the links that load KV"
    CLIENT = "the replayer's own CPU"


def spread(values: Iterable[float | None]) -> Spread:
    return Spread(**percentiles(value for value in values if value is not None))


def sources(counts: dict[str, int]) -> dict[str, int | None]:
    """A tier that was never reported is unknown."""
    return {"hbm": None, "dram": None, "recompute": None, **counts}


def summarize(player: Player, setup: str, timing: Literal["modelled", "measured"]) -> Run:
    """All that the records tell. The target adds what only it knows."""
    run = Run(setup=setup, concurrency=player.concurrency, timing=timing, records=player.records)
    sent, counts = run.measured, Counter[str]()
    good = [record for record in sent if not record.failure]
    failed = [record for record in sent or run.records if record.failure]
    for record in good:
        counts.update(record.tokens_from)
    run.window_s, run.sessions, run.requests = player.window_s, player.sessions, len(sent)
    run.agents = player.agents
    run.failures = {name: sum(record.failure == name for record in failed) for name in FAILURES}
    run.success_rate = len(good) / len(sent) if sent else None
    run.input_tokens, run.tokens_from = counts.total(), sources(counts)
    run.reusable_tokens = sum(record.reusable_tokens for record in good)
    run.output_tokens = sum(record.output_tokens for record in good)
    run.ttft_s = spread(record.ttft_s for record in good)
    run.itl_s = spread(record.itl_s for record in good)
    run.e2e_s = spread(record.e2e_s for record in good)
    run.interactivity = 1 / run.itl_s.p90 if run.itl_s.p90 else None
    if good:
        _rates(run, good, player.opened_s + run.window_s, player.scenario)
    if failed and not good:
        first = "every request" if sent else "a primer"
        run.problems.append(f"{first} failed ({failed[0].failure}: {failed[0].error})")
    elif not sent:
        run.problems.append("no request fell in the window")
    if player.scenario.duration_s and _rising(good, player.opened_s, run.window_s):
        run.problems.append("it is unstable: TTFT rose all through the window")
    return run


def _rates(run: Run, good: list[Record], closed_s: float, scenario: Scenario) -> None:
    """Only what was delivered within the window counts, or overload would look like speed."""
    inputs = outputs = 0.0
    for record in good:
        if (left := closed_s + 1e-6 - record.sent_s - (record.ttft_s or 0)) >= 0:
            inputs += record.input_tokens
            outputs += record.output_tokens * min(1, left / (record.decode_s or 1e-9))
    run.output_tokens_per_s = outputs / run.window_s
    run.total_tokens_per_s = (inputs + outputs) / run.window_s
    if not (gpus := scenario.gpus):
        return
    run.output_tokens_per_gpu_s = run.output_tokens_per_s / gpus
    run.total_tokens_per_gpu_s = run.total_tokens_per_s / gpus
    rates, share = scenario.rates, gpus / (scenario.node_gpus or gpus)
    if inputs and rates.host is not None and rates.gpu is not None and rates.storage is not None:
        cost = ((rates.host + rates.storage) * share + rates.gpu * gpus) * run.window_s / 3600
        run.cost_per_million_tokens = cost * 1e6 / (inputs + outputs)
        run.cost_per_session = cost / run.sessions if run.sessions else None


def _rising(good: list[Record], opened_s: float, window_s: float) -> bool:
    thirds: list[list[float]] = [[], [], []]
    for record in good:
        thirds[min(2, int(3 * (record.sent_s - opened_s) / window_s))].append(record.ttft_s or 0)
    return min(map(len, thirds)) >= ENOUGH and all(
        later > RISE * earlier for earlier, later in pairwise(map(np.median, thirds))
    )


def client_was_the_limit(run: Run) -> bool:
    lag = run.client_lag_s and run.client_lag_s.p90
    return (lag or 0) > max(CLIENT_LAG_S, CLIENT_SHARE * (run.ttft_s.p50 or 0))


def faults(run: Run, targets: Targets) -> Iterator[str]:
    """Why its replies cannot be trusted."""
    if run.pages_wrong:
        yield f"{run.pages_wrong:,} loaded pages had the wrong bytes"
    if not run.success_rate:
        return  # summarize has said why
    if run.success_rate < targets.success_rate:
        last = next(record for record in reversed(run.records) if record.failure)
        yield (
            f"{run.success_rate:.1%} of requests succeeded, below {targets.success_rate:.1%} "
            f"({last.failure}: {last.error})"
        )
    if wrong := run.failures["wrong_data"]:
        yield f"{wrong:,} replies had wrong data"
    if (overflows := run.failures["context_overflow"]) > MAX_OVERFLOWS * run.requests:
        yield f"{overflows:,} requests overflowed the context; set --max-context or --scale"


def missed(run: Run, targets: Targets) -> Iterator[str]:
    """The latency targets that it does not meet."""
    if (most := targets.ttft_p90_s) and (ttft := run.ttft_s.p90 or 0) > most:
        yield f"p90 TTFT is {ttft:,.2f} s, above {most:g} s"
    if (least := targets.interactivity) and run.success_rate:
        if run.interactivity is None:
            yield "interactivity is unknown, as no reply came in several parts"
        elif run.interactivity < least:
            yield f"interactivity is {run.interactivity:,.1f} tokens/s, below {least:g}"


def underused(run: Run, targets: Targets) -> bool:
    return run.gpu_busy is not None and run.gpu_busy < targets.gpu_busy


def judged(run: Run, targets: Targets) -> Run:
    run.problems += [*faults(run, targets), *missed(run, targets)]
    if client_was_the_limit(run):
        run.limit = Limit.CLIENT.value
        run.problems.append("the replayer lagged, so its times are too long; give it its own core")
    if underused(run, targets):
        run.problems.append(f"the GPUs are {run.gpu_busy:.0%} busy, below {targets.gpu_busy:.0%}")
    run.valid = not run.problems
    return run
