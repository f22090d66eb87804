"""A profile's times, fitted to the records of a live run."""

from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ..errors import BadInput
from .profile import SHORTEST_STEP_S, Costs, Profile
from .results import Record, Result

FEWEST = 12  # requests for each of the two fits
TOGETHER_S = 0.003  # first tokens this close come from one step
MIXES = {"sglang": False, "vllm": True}  # their defaults
Floats = NDArray[np.float64]


def fitted(result: Result, base: Profile) -> Profile:
    """Page sizes stay the base's, and so does the link's rate unless the run has many loads."""
    live = result.scenario.live
    if not live:
        raise BadInput("that result is modelled; fit to one from `kvstore replay --url`")
    answered = ([record for record in run.records if not record.failure] for run in result.runs)
    runs = [
        _Requests.of(records, base.prefill_batch_tokens) for records in answered if _known(records)
    ]
    mixed = MIXES.get(live.engine or "", base.mixed_steps)
    *prefill, _ = _solve(
        [row for run in runs for row in _prefills(run)],
        "found no prefill under way and have known cache sources",
    )
    step, token, cached, pair, loaded = prefill
    decode, request, context, _ = _solve(
        [row for run in runs for row in _decodes(run, prefill, mixed)], "decoded several tokens"
    )
    costs = Costs(base, result.scenario.gpus or 1, 1)
    flops, each = base.flops_per_s * costs.tp, costs.gpu_bytes_per_token
    hbm_tokens = live.hbm_tokens or Costs(base, base.gpus, 1).hbm_tokens
    return replace(
        base,
        name=f"fitted to {live.model}",
        gpus=costs.tp,
        gpu_bytes=hbm_tokens * each,
        dense_bytes=0,  # reading the weights is part of the fitted step
        expert_bytes=0,
        link_bytes_per_s=each / loaded if loaded else base.link_bytes_per_s,
        prefill_step_s=max(step, SHORTEST_STEP_S),
        prefill_cached_s=cached,
        flops_per_token=max(1, token * flops),
        flops_per_pair=pair * flops,
        mixed_steps=mixed,
        decode_step_s=max(decode, SHORTEST_STEP_S),
        decode_request_s=request,
        decode_bytes_per_token=context * base.hbm_bytes_per_s * costs.tp / costs.copies,
    )


def _known(records: list[Record]) -> bool:
    return bool(records) and all("recompute" in record.tokens_from for record in records)


class _Requests(NamedTuple):
    """A run's, in the order that they were sent."""

    sent: Floats
    first: Floats
    end: Floats
    total: Floats  # tokens in the prompt
    output: Floats
    work: Floats  # the terms of their prefills. A batch's steps count for its first request.

    @classmethod
    def of(cls, records: list[Record], batch_tokens: int) -> Self:
        sent, ttft, e2e, total, output, new, loaded = np.array(
            [
                [r.sent_s, r.ttft_s or 0, r.e2e_s or 0, r.input_tokens, r.output_tokens]
                + [r.tokens_from.get(source, 0) for source in ("recompute", "dram")]
                for r in records
            ],
            float,
        ).T
        order, steps = (first := sent + ttft).argsort(), np.zeros(len(records))
        batches = np.flatnonzero(np.diff(first[order], prepend=-1) > TOGETHER_S)
        tokens = np.add.reduceat(np.maximum(new[order], 1), batches)
        steps[order[batches]] = np.ceil(tokens / batch_tokens)
        work = np.array([steps, new, total - new, new * (total - new / 2), loaded])
        return cls(sent, first, sent + e2e, total, output, work)


def _until(edges: Floats, times: Floats, weights: Floats) -> Floats:
    """The weight of the edges up to each time."""
    order = edges.argsort()
    return np.append(0, weights[order].cumsum())[edges[order].searchsorted(times, "right")]


def _within(starts: Floats, stops: Floats, times: Floats, weights: Floats) -> Floats:
    """The weight of the intervals that are open just after each time."""
    return _until(starts, times, weights) - _until(stops, times, weights)


def _prefills(run: _Requests) -> Floats:
    """Each stretch of time in which some request awaited its first token, and the work in it.
    The last term, the wait for decode steps, the model works out itself."""
    sent, first, ones = run.sent, run.first, np.ones(len(run.sent))
    starts = np.flatnonzero(np.append(True, sent[1:] >= np.maximum.accumulate(first)[:-1]))
    seconds = np.maximum.reduceat(first, starts) - sent[starts]
    decoding = _within(first, run.end, sent[starts], ones) > 0
    return np.vstack([seconds, np.add.reduceat(run.work, starts, 1), decoding]).T


def _decodes(run: _Requests, prefill: list[float], mixed: bool) -> Floats:
    """Each request's time after its first token, its steps, and the requests and tokens in them.
    The last term is the time of others' prefills."""
    long = run.output > 2
    first, end, steps = run.first[long], run.end[long], run.output[long] - 1
    prefills, prefill_s = (
        np.subtract(*(_until(run.first, at + TOGETHER_S, weights) for at in (end, first)))
        for weights in (run.work[0], prefill @ run.work)
    )
    edges, terms = np.unique([run.first, run.end]), []
    for weights in np.ones(len(run.total)), run.total:
        level = _within(run.first, run.end, edges[:-1], weights)
        area = np.append(0, (np.diff(edges) * level).cumsum())
        within = area[edges.searchsorted(end)] - area[edges.searchsorted(first)]
        terms.append(steps * within / np.maximum(end - first, 1e-9))
    own = np.maximum(steps - prefills * mixed, 0)
    return np.vstack([end - first, own, *terms, prefill_s]).T


def _solve(rows: list[Floats], which: str) -> list[float]:
    """Factors, none below 0, that make each row's terms sum to its first number. It minimizes the
    absolute error relative to the fit, so that neither stalls nor long requests rule it."""
    if len(rows) < FEWEST:
        raise BadInput(
            f"only {len(rows)} requests {which}, and a fit needs {FEWEST}; "
            "replay longer, with --out and a level of 1 or 2"
        )
    table = np.array(rows, float)
    seen, terms = table[:, 0], table[:, 1:]
    scale = np.maximum(terms.max(axis=0), 1e-30)
    used = np.count_nonzero(terms, axis=0) >= FEWEST  # a rarer term would only fit noise
    terms, weights = terms / scale, 1 / np.maximum(seen, 1e-6)
    for _ in range(30):
        factors = np.zeros(len(used))
        factors[used] = np.linalg.lstsq(terms[:, used] * weights[:, None], seen * weights, None)[0]
        if factors.min() < 0:
            used[factors.argmin()] = False
            continue
        fit = np.maximum(terms @ factors, 1e-6)
        weights = 1 / np.sqrt(fit * np.maximum(abs(seen - fit), 0.05 * fit))
    return [float(factor) for factor in factors / scale]
