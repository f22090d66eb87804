"""Time to first token: recomputed, from HBM, after a whole load, and beside a layer-wise load

The model has random weights, and the matrix products of one TP8 rank of a 70B model. Its attention
is dense, over every byte of the cached prefix. By default: every model's shape at 141,824 tokens.
On a CPU the model is narrow, and the prefix has 1,024 tokens.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import click
import torch
from torch.nn.functional import scaled_dot_product_attention

from . import contest
from .buffers import Buffers
from .common import Row, beside, named_medians, seconds
from .contender import Contender
from .contest import OURS, Contest, Figures, Results
from .ours import Kvstore
from .shapes import LONG, MODELS, Case, Shape

HEAD = 128
CHUNK = 8192  # tokens in a step of chunked prefill


class Model:
    def __init__(self, buffers: Buffers) -> None:
        gpu = buffers.device != "cpu"
        self._heads, width, up, down = (8, 8192, 8448, 4608) if gpu else (1, 128, 256, 128)
        dtype = torch.bfloat16 if gpu else torch.float32
        random = partial(torch.randn, dtype=dtype, device=buffers.device)
        self._up, self._down = random(width, up) / width**0.5, random(down, width) / down**0.5
        self.inputs = lambda tokens: random(tokens, width)
        self._layers: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for g in range(len(buffers.groups)):
            for layer, tensors in buffers.layers(g).items():
                pair = len(tensors) == 2 and tensors[0].shape == tensors[1].shape  # K and V
                pairs = [tensors] if pair else [(tensor, tensor) for tensor in tensors]
                self._layers.setdefault(layer, []).extend(pairs)

    def prefill(
        self, x: torch.Tensor, wait_layer: Callable[[int], object] = int, share: float = 1
    ) -> torch.Tensor:
        """Attends to that share of the prefix. Returns a sum for each attention, on the host."""
        sums = []
        for layer, pairs in self._layers.items():
            hidden = x @ self._up
            wait_layer(layer)
            query = hidden[:, : self._heads * HEAD].reshape(1, 1, -1, HEAD)
            for pair in pairs:
                key, value = (_rows(tensor, share).to(x.dtype) for tensor in pair)
                sums.append(
                    scaled_dot_product_attention(query, key, value).sum(dtype=torch.float32)
                )
            hidden[:, : len(self._down)] @ self._down
        return torch.stack(sums).cpu()

    def recompute(self, tokens: int) -> None:
        """The work of a causal prefill: a chunk's mean token attends to all before its middle."""
        x = self.inputs(min(CHUNK, tokens))
        for start in range(0, tokens, CHUNK):
            chunk = x[: tokens - start]
            self.prefill(chunk, share=(start + len(chunk) / 2) / tokens)


def _rows(tensor: torch.Tensor, share: float) -> torch.Tensor:
    count = max(int(tensor.nbytes * share) // (2 * HEAD), 1)
    return tensor.reshape(-1)[: count * 2 * HEAD].view(torch.bfloat16).view(1, 1, count, HEAD)


def measure(rounds: int, new: int, recompute: bool, contender: Contender, case: Case) -> Figures:
    def loaded(by_layer: bool) -> Figures:
        buffers.wipe()  # so a layer that is read too early changes the output
        began = time.perf_counter()
        with contender.hit(keys) as hit:
            loading = contender.load(hit, slots)
            if not by_layer:
                loading.wait()
            waited = time.perf_counter() - began
            output = model.prefill(x, loading.wait_layer if by_layer else int)
            took = time.perf_counter() - began
            if by_layer:
                loading.wait()
        buffers.check(slots, slots)
        if not torch.equal(output, wanted):
            raise AssertionError("the model's output differs from that of a hit in HBM")
        return {"layer-wise": took} if by_layer else {"whole": took, "load": waited}

    def once() -> Figures:
        figures = {"hbm": seconds(lambda: model.prefill(x))} | loaded(by_layer=False)
        return figures | (loaded(by_layer=True) if isinstance(contender, Kvstore) else {})

    with contender.attached(case) as buffers:
        keys, slots = contender.session()
        model = Model(buffers)
        wanted = model.prefill(x := model.inputs(new))
        figures = named_medians([once() for _ in range(rounds + 1)])
        if recompute and type(contender) is Kvstore:
            figures["recompute"] = seconds(lambda: model.recompute(case.tokens + new))
    return figures


def judge(device: str, case: Case, results: Results) -> Iterator[Row]:
    """On a CPU the copy takes the model's cores, so there is no target."""
    ours = {name: took * 1e3 for name, took in results[OURS].items()}
    ways = {way: ours[way] for way in ("recompute", "hbm", "whole", "layer-wise") if way in ours}
    yield beside(f"{case}: ms to the first token", ways, "ms", ours["layer-wise"])
    added = {
        f"{name} {way}": (each[way] - each["hbm"]) * 1e3
        for name, each in results.items()
        for way in ("layer-wise", "whole")
        if way in each
    }
    outlasts = ours["hbm"] > ours["load"]
    most = max(10, 0.05 * ours["hbm"]) if device != "cpu" and outlasts else None
    what = f"{case}: ms over an HBM hit" + ("" if outlasts else ", when the load outlasts prefill")
    yield beside(what, added, "ms", added[f"{OURS} layer-wise"], most=most)


@contest.shape_option
@contest.tokens_option
@click.option(
    "--new", type=click.IntRange(1), help="Uncached tokens.  [default: 2048; on a CPU 16]"
)
@click.option("--recompute/--no-recompute", default=True, help="Time one prefill with no hit.")
@contest.device_option
@contest.rounds_option(3)
@contest.contest_options
def run(
    models: tuple[Shape, ...],
    tokens: tuple[int, ...],
    new: int | None,
    recompute: bool,
    device: str,
    rounds: int,
    **options: Any,
) -> Iterator[Row]:
    length, usual = (1024, 16) if device == "cpu" else (LONG, 2048)
    cases = [Case.of(shape, n) for shape in models or MODELS for n in tokens or [length]]
    for case in cases:
        if min(case.shape.groups[0].pieces) * case.pages < 2 * HEAD:
            raise click.UsageError(f"{case}: attention needs {2 * HEAD} bytes in every tensor")
    timed = partial(measure, rounds, new or usual, recompute)
    return Contest(device, **options).rows(timed, cases, partial(judge, device))
