"""A whole replay: the validation rung, then each level in each setup."""

from collections.abc import Callable, Sequence
from importlib.metadata import version

from msgspec.structs import replace

from ..errors import Error
from . import answer, metrics
from .player import Advance, Player
from .results import Result, Run, Scenario
from .workload import Workload

VALIDATION_REQUESTS = 4


def climb(
    workload: Workload,
    scenario: Scenario,
    run: Callable[..., Run],
    setups: Sequence[str],
    features: Sequence[str],
    track: Callable[[str], Advance],
    keep: Callable[[Result], object],
) -> Result:
    """`run` takes a player, a setup and maybe a pool size. After Ctrl-C or an error, the result
    has the runs that finished. `keep` gets it before each later run, in case of worse."""
    result = Result(version=version("kvstore-pool"), scenario=scenario, runs=[])
    sizes = scenario.modelled.pool_tokens if scenario.modelled else []

    def rung(level: int, setup: str, *size: int) -> Run:
        if result.runs:
            keep(replace(result, stopped="it had not finished"))
        label = f"concurrency {level}, {setup}" + "".join(f", {n:,} tokens" for n in size)
        return run(Player(workload, scenario, level, track(label)), setup, *size)

    try:
        brief = replace(scenario, duration_s=None, session_idle_s=0)
        check = run(
            Player(workload, brief, 1, track("validation"), VALIDATION_REQUESTS), setups[-1]
        )
        check.problems = list(metrics.faults(check, scenario.targets)) or (
            [] if check.success_rate else check.problems[:1]
        )
        check.valid = not check.problems
        result.validation.append(check)
        if check.problems:
            raise Error(f"validation at concurrency 1 failed: {check.problems[0]}")
        for level in scenario.concurrency:
            for setup in setups:
                result.runs.append(rung(level, setup))
            if len(sizes) > 1:
                curve = [replace(rung(level, "pool", size), records=[]) for size in sizes[:-1]]
                pool = next(run for run in reversed(result.runs) if run.setup == "pool")
                curve.append(replace(pool, records=[]))
                result.curve += curve
                result.smallest_pool_bytes[level] = answer.smallest(curve, scenario.targets)
            for feature in features:
                result.features.append(replace(rung(level, feature), records=[]))
    except KeyboardInterrupt:
        result.stopped = "interrupted"
    except (Error, OSError) as error:
        result.stopped = str(error)
    result.answer = answer.answer(result)
    return result
