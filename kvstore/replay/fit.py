"""A profile's times, fitted to the records of a live run."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ..errors import BadInput
from .profile import SHORTEST_STEP_S, Costs, Profile
from .results import Record, Result

FEWEST = 12  # requests for each of the two fits
Floats = NDArray[np.float64]


def fitted(result: Result, base: Profile) -> Profile:
    """Page sizes stay the base's, and so does the link's rate unless the run has many loads."""
    live = result.scenario.live
    if not live:
        raise BadInput("that result is modelled; fit to one from `kvstore replay --url`")
    runs = [[record for record in run.records if not record.failure] for run in result.runs]
    step, token, cached, pair, loaded, _ = _solve(
        [row for records in runs for row in _prefills(records)],
        "found no prefill under way and have known cache sources",
    )
    decode, request, context = _solve(
        [row for records in runs for row in _decodes(records)], "decoded several tokens"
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
        decode_step_s=max(decode, SHORTEST_STEP_S),
        decode_request_s=request,
        decode_bytes_per_token=context * base.hbm_bytes_per_s * costs.tp / costs.copies,
    )


def _times(records: list[Record]) -> Floats:
    """When each was sent, had its first token, and ended."""
    rows = [[r.sent_s + s for s in (0, r.ttft_s or 0, r.e2e_s or 0)] for r in records]
    return np.array(rows, float).reshape(-1, 3).T


def _within(starts: Floats, stops: Floats, times: Floats, weights: Floats) -> Floats:
    """The weight of the intervals that are open just after each time."""

    def until(edges: Floats) -> Floats:
        order = edges.argsort()
        return np.append(0, weights[order].cumsum())[edges[order].searchsorted(times, "right")]

    return until(starts) - until(stops)


def _prefills(records: list[Record]) -> Iterator[list[float]]:
    """Each stretch of time in which some request awaited its first token, and the work in it.
    The last term, the wait for a decode step, the model works out itself."""
    if not records or any("recompute" not in record.tokens_from for record in records):
        return
    sent, first, end = _times(records)
    total = np.array([record.input_tokens for record in records], float)
    new, loaded = np.array(
        [[r.tokens_from.get(n, 0) for n in ("recompute", "dram")] for r in records], float
    ).T
    ones, until = np.ones(len(records)), np.maximum.accumulate(first)
    starts = np.flatnonzero(np.append(True, sent[1:] >= until[:-1]))
    terms = np.add.reduceat([ones, new, total - new, new * (total - new / 2), loaded], starts, 1)
    seconds = np.maximum.reduceat(first, starts) - sent[starts]
    yield from np.vstack([seconds, terms, _within(first, end, sent[starts], ones) > 0]).T.tolist()


def _decodes(records: list[Record]) -> Iterator[list[float]]:
    """A request's mean step, batch and context, over the time in which no prefill held it up."""
    sent, first, end = _times(records)
    edges, ones = np.unique([sent, first, end]), np.ones(len(records))
    free = np.diff(edges) * (_within(sent, first, edges[:-1], ones) == 0)
    tokens = np.array([record.input_tokens for record in records], float)
    terms = 1, *(_within(first, end, edges[:-1], weights) for weights in (ones, tokens))
    sums = np.array([np.append(0, (free * term).cumsum()) for term in terms])
    spans = sums[:, edges.searchsorted(end)] - sums[:, edges.searchsorted(first)]
    for record, (time, batch, context) in zip(records, spans.T, strict=True):
        if record.output_tokens > 2 and time > 0:
            yield [time / (record.output_tokens - 1), 1, batch / time, context / time]


def _solve(rows: list[list[float]], which: str) -> list[float]:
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
