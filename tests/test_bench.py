"""Every benchmark command runs, on the CPU and at tiny sizes. Nothing here depends on a time."""

import json
import os

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from bench import __main__ as cli
from bench import contest, peers, shapes
from bench.buffers import Buffers
from bench.common import Row
from bench.contender import Loading
from bench.ours import Kvstore
from bench.shapes import Case, Group, Shape

GROUPS = [Group({0: (512, 528), 1: (256,)}), Group({1: (1024,)}, window=True)]
HYBRID = Shape("hybrid", 64, GROUPS, bf16=True)
SMALL = "--shape hybrid --rounds 1 --pool-size 1MiB --against none"
OURS = {"cpu": "", "cuda": "--against kvstore-dma --against kvstore-pack"}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "hybrid", HYBRID)
    monkeypatch.setattr("bench.ours.MOST_TURNS", 10)

    def invoke(line, plot="--no-plot"):
        return CliRunner().invoke(cli.main, ["--out", str(tmp_path), plot, *line.split()])

    return invoke


def rows(result, path):
    assert path.exists(), result.exception or result.output
    saved = json.loads(path.read_text())["rows"]
    assert result.exit_code == any(not row["met"] for row in saved)
    return {row["what"].rpartition(": ")[2]: row for row in saved}


@pytest.mark.parametrize(
    ("line", "measure"),
    [
        ("transfer --tokens 64 --tokens 8192 --shape 2x1031", "pages in the median page's run"),
        ("overlap --tokens 4096", "rate kept beside stores"),
        ("ttft --tokens 256 --new 2", "ms to the first token"),
    ],
)
def test_copy_benchmarks(bench, tmp_path, device, line, measure):
    result = bench(f"{line} {SMALL} --device {device} {OURS[device]}")
    found = rows(result, tmp_path / f"{line.split()[0]}.json")
    assert found[measure]["value"] > 0 and "failed" not in found
    assert measure in result.stdout


def test_lookup_with_a_plot(bench, tmp_path):
    found = rows(bench(f"lookup --pages 100 {SMALL}", "--plot"), tmp_path / "lookup.json")
    assert [*found["time, against a bare round trip"]["figures"]] == ["bare", "kvstore"]
    assert "against a bare round trip" in (tmp_path / "lookup.html").read_text()


def test_clients(bench, tmp_path):
    line = "clients --clients 3 --seconds 0.3 --lookups 200 --stores 50 --tokens 256"
    found = rows(bench(f"{line} --pool-size 4MiB --against none"), tmp_path / "clients.json")
    assert found["share of them that hit"]["value"] == 1
    assert found["a lookup's p99, ms"]["most"] == 5


@pytest.mark.parametrize("command", ["transfer", "overlap", "ttft"])
def test_a_load_that_copies_nothing_is_caught(bench, monkeypatch, command):
    monkeypatch.setattr(Kvstore, "load", lambda *_: Loading(int, int))
    assert "wrong bytes" in str(bench(f"{command} --tokens 256 {SMALL}").exception)


def test_the_check_sees_one_bit_and_swapped_layers():
    buffers = Buffers(Case(HYBRID, 3), "cpu", Kvstore("cpu", 0, []).allocate)
    slots, (first, second) = buffers.slots(), buffers.layers(0)[0]
    for damage in lambda: first[2, -1].bitwise_xor_(1), lambda: first.copy_(second[:, :512]):
        buffers.fill()
        buffers.check(slots, slots)
        damage()
        with pytest.raises(AssertionError, match="wrong bytes"):
            buffers.check(slots, slots)
    assert torch.isfinite(first.view(torch.bfloat16)).all()


@pytest.mark.skipif(os.geteuid(), reason="a network namespace needs root")
def test_a_peer_that_fails_is_a_miss_and_the_rest_is_kept(bench, tmp_path):
    (package := peers.environment(tmp_path, "mooncake") / "mooncake").mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError('a broken install')")
    line = f"lookup --pages 4 --rounds 1 --pool-size 1MiB --peers {tmp_path}"
    found = rows(result := bench(line), tmp_path / "lookup.json")
    assert result.exit_code == 1
    assert "a broken install" in found["failed"]["detail"]
    assert found["time, against a bare round trip"]["met"]


def test_gpu_targets():
    from bench import overlap, transfer, ttft

    def missed(module, tokens, **results):
        case = Case.of(shapes.SHAPES["mla"], tokens)
        return [r.what.split(": ")[1] for r in module.judge("cuda", case, results) if not r.met]

    ours = {"plain load": 1, "load": 1.07, "plain store": 1, "store": 1.08, "runs": 1, "run": 1}
    ours |= {"start load": 0.0009, "start store": 0.0011}
    assert missed(transfer, 8192, kvstore=ours, lmcache={"load": 1.06, "store": 2}) == [
        "load, against the best peer",
        "store, against a plain copy",
        "ms to start a store",
    ]
    short = missed(transfer, 4096, kvstore=ours | {"load": 1.16, "start store": 0})
    assert short == ["time of a short load, against its bytes'"]

    ours = {"plain busy load": 1, "busy load": 1.17, "plain loss": 0.1, "loss": 0.16, "TFLOP/s": 1}
    ours |= {"short alone": 0.1, "short behind": 0.2, "long ahead": 1}
    ours |= {"without stores": 1, "beside stores": 1.1}
    results = {"kvstore": ours, "kvstore-dma": ours | {"busy load": 1}}  # which is not a peer
    assert missed(overlap, 2**17, **results) == ["% of the products lost, over a plain copy"]

    ours = {"hbm": 0.4, "load": 0.1, "whole": 0.5, "layer-wise": 0.419}
    assert not missed(ttft, 2**17, kvstore=ours)
    assert missed(ttft, 2**17, kvstore=ours | {"layer-wise": 0.421}) == ["ms over an HBM hit"]
    assert not missed(ttft, 2**17, kvstore=ours | {"layer-wise": 0.6, "load": 0.5})


def test_rows():
    assert Row("", "", -1, most=5).met and not Row("", "", np.nan).met
    assert {"transfer", "overlap", "ttft", "lookup", "clients", "vllm"} <= {*cli.benchmarks()}
    assert contest.ENTRIES.keys() >= {*peers.NAMES}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("transfer --shape mha", "such as 61x41984+8448"),
        ("transfer --pool-size 1MiB", "these cases need"),
        ("lookup --against lmcache --peers nowhere", "python -m bench.peers lmcache"),
        ("lookup --against pegaflow", "needs a GPU"),
        ("clients --clients 4 --writers 4", "too few for a p99"),
    ],
)
def test_bad_options(bench, line, message):
    result = bench(line)
    assert result.exit_code == 2 and message in result.output
