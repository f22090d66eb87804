"""A result's headline, in sentences, for the terminal and the page."""

from collections.abc import Iterator
from math import inf

from msgspec.structs import astuple

from ..sizes import size_text
from . import metrics
from .results import Result, Run, Targets

CLOSE = 1.1  # with no latency target, a pool will do if its p90 TTFT is this near the largest's
NAMES = {
    "no-pool": "Without the pool",
    "pool": "With the pool",
    "host-cache": "With host caches",
    "pool+tiers": "With lower tiers",
}


def answer(result: Result) -> list[str]:
    scenario, runs = result.scenario, result.runs
    targets, said = scenario.targets, []
    if result.stopped:
        said.append(f"The replay stopped early: {result.stopped}.")
    if not runs:
        return said
    level = max(runs, key=lambda run: (run.setup == runs[-1].setup, run.valid, run.concurrency))
    peers = {run.setup: run for run in runs if run.concurrency == level.concurrency}
    if pool := peers.get("pool"):
        said += [compare(peers[name], pool) for name in ("no-pool", "host-cache") if name in peers]
        said += [compare(pool, peers["pool+tiers"])] if "pool+tiers" in peers else []
    for setup in dict.fromkeys(run.setup for run in runs):
        said.append(" ".join(_capacity([run for run in runs if run.setup == setup], targets)))
    if level.concurrency in result.smallest_pool_bytes:
        size = result.smallest_pool_bytes[level.concurrency]
        goal = "meets the latency target" if _aimed(targets) else "is as good as the largest"
        found = f"the smallest pool that {goal} is {size_text(size or 0)}"
        said.append(f"At {_agents(level)}, {found if size else f'no pool size {goal}'}.")
    if scenario.scale != 1:
        said.append(f"All this is for prompts, outputs and pauses scaled by {scenario.scale:g}.")
    rates = astuple(scenario.rates)
    if any(rate is not None for rate in rates) and (None in rates or not scenario.gpus):
        said.append("Costs are unset: they need all three rates, and --gpus for a live server.")
    if not _aimed(targets):
        said.append("To learn how many agents it serves, give --ttft-target and more levels.")
    return [*filter(None, said), f"These are AgentX-style results, with {runs[0].timing} times."]


def compare(before: Run, after: Run) -> str:
    """Empty if either has no times."""
    old, new = before.ttft_s, after.ttft_s
    if not (old.p50 and old.p90 and new.p50 and new.p90):
        return ""
    text = (
        f"At {_agents(after)}, going from {before.setup} to {after.setup} takes p50 TTFT from "
        f"{seconds(old.p50)} to {seconds(new.p50)}, and p90 from {seconds(old.p90)} to "
        f"{seconds(new.p90)} ({old.p90 / new.p90:,.1f}x)."
    )
    if None not in (shares := [share(run, "recompute") for run in (before, after)]):
        text += f" Recomputed tokens go from {shares[0]:.1%} to {shares[1]:.1%}."
    return text


def smallest(curve: list[Run], targets: Targets) -> int | None:
    """The bytes of the first pool that will do. Idle GPUs are not held against it."""
    most = inf if _aimed(targets) else CLOSE * (curve[-1].ttft_s.p90 or 0)
    fit = (run for run in curve if _sound(run, targets) and (run.ttft_s.p90 or 0) <= most)
    return next((run.pool_bytes for run in fit), None)


def share(run: Run, source: str) -> float | None:
    """If some tokens' source is unknown, so are the misses and every source that is not named."""
    hidden = run.tokens_from.get("unknown") and (
        source == "recompute" or source not in run.tokens_from
    )
    count = None if hidden else run.tokens_from.get(source, 0)
    return count / run.input_tokens if count is not None and run.input_tokens else None


def seconds(value: float) -> str:
    return f"{value:,.2f} s" if value >= 0.1 else f"{value * 1000:.1f} ms"


def money(value: float) -> str:
    return f"{value:,.2f}" if value >= 1 else f"{value:.3g}"


def _aimed(targets: Targets) -> bool:
    return bool(targets.ttft_p90_s or targets.interactivity)


def _agents(run: Run) -> str:
    count = run.concurrency if run.agents is None else run.agents
    return f"{count:,} agent{'s' * (count != 1)}" if count else "the recorded arrivals"


def _sound(run: Run, targets: Targets) -> bool:
    """It has no problem, but for idle GPUs."""
    return len(run.problems) == metrics.underused(run, targets)


def _capacity(runs: list[Run], targets: Targets) -> Iterator[str]:
    """One setup's best level, and what stands in the way of the next."""
    runs = sorted(runs, key=lambda run: run.concurrency)
    name = NAMES.get(runs[0].setup, f"With {runs[0].setup}")
    met = [run for run in runs if _sound(run, targets)]
    best = max(met, key=lambda run: (run.valid, run.concurrency), default=None)
    beyond = next((run for run in runs if not best or run.concurrency > best.concurrency), None)
    if not best:
        yield f"{name}, no level is valid."
    else:
        speed = f" and {best.interactivity:,.1f} tokens/s each" if best.interactivity else ""
        load = (
            "the engine serves {} within the target, at" if _aimed(targets) else "running {} gives"
        )
        ttft = seconds(best.ttft_s.p90 or 0)
        yield f"{name}, {load.format(_agents(best))} a p90 TTFT of {ttft}{speed}."
        if best.problems:
            yield f"That is no operating point: {best.problems[0]}."
        if (cost := best.cost_per_million_tokens) is not None:
            each = (
                f", and a session {money(best.cost_per_session)}" if best.cost_per_session else ""
            )
            yield f"A million tokens cost {money(cost)}{each}."
    if beyond:
        yield f"At {_agents(beyond)}, {beyond.problems[0]}."
    if not beyond and metrics.underused(runs[-1], targets):
        yield "Nothing ran out; try higher levels."
    elif limit := (beyond or runs[-1]).limit:
        yield f"What runs out first is {limit}."
