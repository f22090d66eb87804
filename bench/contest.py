"""One measurement, made on kvstore and then on every other contender that can run here."""

import faulthandler
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import click
import torch

from kvstore.sizes import size

from . import peers, shapes
from .common import Row, beside, number
from .contender import Contender, Unsupported
from .network import loopback_only
from .shapes import Case

Figures = dict[str, float]
Measure = Callable[[Contender, Case], Figures]
Results = dict[str, Figures]  # by contender


class Entry(NamedTuple):
    contender: str
    devices: tuple[str, ...] = ("cpu", "cuda")
    peer: str | None = None


OURS = "kvstore"
ENTRIES = {
    OURS: Entry("bench.ours:Kvstore"),
    "kvstore-dma": Entry("bench.ours:KvstoreDma", ("cuda",)),
    "kvstore-pack": Entry("bench.ours:KvstorePack", ("cuda",)),
    "mooncake": Entry("bench.peers.mooncake:Mooncake", peer="mooncake"),
    "lmcache": Entry("bench.peers.lmcache:LMCache", peer="lmcache"),
    "pegaflow": Entry("bench.peers.pegaflow:PegaFlow", ("cuda",), "pegaflow"),
    "pegaflow-blocks": Entry("bench.peers.pegaflow:PegaFlowBlocks", ("cuda",), "pegaflow"),
}
FAULT = re.compile(r"^(?:[\w.]*(?:Error|Exception)|Timeout|Fatal).*", re.MULTILINE)
QUIET = {"DO_NOT_TRACK": "1", "LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "WARNING"}
# Or glibc unmaps LMCache's temporary tensors, and page faults halve its rate on a CPU.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}

shape_option = click.option(
    "--shape",
    "models",
    type=shapes.shape,
    multiple=True,
    help=f"{', '.join(shapes.SHAPES)}, or layers and the bytes of their pieces in a 64-token "
    "page, as in 61x41984+8448. Repeatable.",
)
tokens_option = click.option(
    "--tokens", type=click.IntRange(1, 2**20), multiple=True, help="A prompt's length. Repeatable."
)
device_option = click.option(
    "--device",
    type=click.Choice(["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]),
    default="cuda" if torch.cuda.is_available() else "cpu",
    help="Where the engine's buffers are.",
)


def rounds_option(default: int) -> Callable[[Any], Any]:
    return click.option(
        "--rounds", type=click.IntRange(1), default=default, help="Timed, after one that is not."
    )


def contest_options(run: Any) -> Any:
    """The arguments of `Contest`."""
    against = click.option(
        "--against",
        type=click.Choice([name for name in (*ENTRIES, "none") if name != OURS]),
        multiple=True,
        help="The other contenders. Repeatable.  [default: all that are installed]",
    )
    capacity = click.option("--pool-size", type=size, help="[default: to suit the largest case]")
    patience = click.option(
        "--patience",
        type=click.IntRange(1),
        default=120,
        help="Seconds for a case, after which another contender is ended as hung.",
    )
    return against(peers.folder_option(capacity(patience(run))))


class Contest:
    def __init__(
        self,
        device: str,
        against: tuple[str, ...],
        folder: Path,
        pool_size: int | None,
        patience: int,
    ) -> None:
        self.device, self._folder, self._capacity = device, folder, pool_size
        self._patience = patience
        self._notes: list[Row] = []
        self._others = [name for name in against if name != "none"]
        for name in self._others:
            if lack := self._lack(name):
                raise click.BadParameter(f"{name} {lack}", param_hint="--against")
        if not against:
            self._others = [name for name in ENTRIES if name != OURS and not self._lack(name)]

    def _lack(self, name: str) -> str | None:
        _, devices, peer = ENTRIES[name]
        if self.device not in devices:
            return "needs a GPU"
        if peer and not peers.environment(self._folder, peer).exists():
            return f"is not in {self._folder}; install it with: python -m bench.peers {peer}"
        return None

    def rows(
        self,
        measure: Measure,
        cases: list[Case],
        judge: Callable[[Case, Results], Iterator[Row]],
        capacity: int = 2**28,
        prompts: float = 2.25,  # a hit, a store and other sessions
        apart: bool = False,
    ) -> Iterator[Row]:
        """The pool has `capacity` bytes, or room for that many `prompts` if that is more.

        `measure` must be picklable. With `apart`, kvstore too runs in a process of its own.
        """
        least = int(prompts * max(case.bytes for case in cases))
        if self._capacity is not None and self._capacity < least:
            raise click.BadParameter(
                f"these cases need {least:,} bytes, not {self._capacity:,}",
                param_hint="--pool-size",
            )
        capacity = self._capacity or max(least, capacity)
        results: list[Results] = [{} for _ in cases]
        for name in OURS, *self._others:
            job = name, measure, self.device, capacity, cases
            outcomes = self._apart(job) if apart or name != OURS else _outcomes(*job)
            for at, outcome in enumerate(outcomes):
                if isinstance(outcome, dict):
                    results[at][name] = outcome
                    outcome = ", ".join(f"{k} {number(v)}" for k, v in outcome.items())
                click.echo(f"{name}, {cases[at]}: {outcome}", err=True)
        for case, result in zip(cases, results, strict=True):
            yield from judge(case, result) if OURS in result else ()
        yield from self._notes

    def _apart(self, job: tuple[Any, ...]) -> Iterator[Figures | str]:
        """A crash or a hang ends only this contender's part, and counts as a miss."""
        name, peer = job[0], ENTRIES[job[0]].peer
        paths = [peers.environment(self._folder, peer)] if peer else []
        paths += [Path(__file__).parents[1], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        env = os.environ | QUIET | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
        env |= MALLOC if peer else {}
        env |= {"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(
                [sys.executable, "-m", __name__], **pipes, stderr=log, env=env, process_group=0
            ) as worker,
        ):
            try:
                worker.stdin.write(pickle.dumps((self._patience, job)))
                worker.stdin.close()
                with suppress(EOFError):
                    for _ in job[-1]:
                        yield pickle.load(worker.stdout)
                worker.wait()
            finally:
                with suppress(ProcessLookupError, subprocess.TimeoutExpired, KeyboardInterrupt):
                    worker.send_signal(signal.SIGINT)  # if it still runs, it cleans up
                    worker.wait(10)
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
            if worker.returncode:
                log.seek(0)
                tail = log.read()[-6000:].decode(errors="replace").strip()
                click.echo(tail, err=True)
                cause = [f"exit status {worker.returncode}", *re.findall(FAULT, tail)][-1][:200]
                self._notes.append(Row(f"{name}: failed", cause, math.nan))


def column(results: Results, figure: str, scale: Callable[[float], float] = float) -> Figures:
    return {name: scale(each[figure]) for name, each in results.items() if figure in each}


def ms(results: Results, figure: str) -> Figures:
    return column(results, figure, lambda seconds: seconds * 1e3)


def rate_rows(
    case: Case, results: Results, way: str, least: float | None, lead: float = 1
) -> Iterator[Row]:
    """Rates from the seconds in `way` and "plain `way`": against that copy, and the best peer."""
    rates = column(results, way, lambda seconds: case.bytes / seconds / 1e9)
    plain = case.bytes / results[OURS][f"plain {way}"] / 1e9
    ours = {name: rate for name, rate in rates.items() if not ENTRIES[name].peer}
    what, figures = f"{case}: {way}, against", {"plain copy": plain} | ours
    yield beside(f"{what} a plain copy", figures, "GB/s", rates[OURS] / plain, least=least)
    if others := [rate for name, rate in rates.items() if name not in ours]:
        yield beside(f"{what} the best peer", rates, "GB/s", rates[OURS] / max(others), least=lead)


def _outcomes(
    name: str, measure: Measure, device: str, capacity: int, cases: list[Case]
) -> Iterator[Figures | str]:
    """A case that another contender fails does not cost the later ones."""
    failures = []
    contender = resolve_name(ENTRIES[name].contender)(device, capacity, cases)
    with contender.serve():
        for case in cases:
            try:
                yield measure(contender, case)
            except Unsupported as reason:
                yield f"skipped: {reason}"
            except Exception as error:
                if name == OURS:
                    raise
                failures.append("".join(traceback.format_exception(error)))
                yield f"failed: {error!r}"
    if failures:
        sys.exit(failures[0])


def _work() -> None:
    patience, job = pickle.load(sys.stdin.buffer)
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # peers print
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    faulthandler.dump_traceback_later(patience, exit=True)
    with loopback_only() if ENTRIES[job[0]].peer else nullcontext():
        for outcome in _outcomes(*job):
            answers.write(pickle.dumps(outcome))
            faulthandler.dump_traceback_later(patience, exit=True)


if __name__ == "__main__":
    _work()
