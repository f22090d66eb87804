import asyncio
import json
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from kvstore.replay import formats
from kvstore.replay.clock import VirtualLoop
from kvstore.replay.dram import Dram
from kvstore.replay.hbm import Hbm
from kvstore.replay.profile import SHIPPED, load_profile
from kvstore.replay.scenario import Player, Scenario, Served

from .support import TRACES, call, eventually, marker, needs_traces, run, weka


def sends(trace, scenario, reply_s=2):
    """(time, play, blocks, tokens asked for) of each request, on a target of fixed latency."""
    log = []

    async def target(play, request, output):
        log.append(
            (round(asyncio.get_running_loop().time()), play.number, len(request.blocks), output)
        )
        await asyncio.sleep(reply_s)
        return Served(0, 0, 0, 0)

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        served = runner.run(Player(scenario, target, lambda done: None).play([trace]))
    return log, len(served)


def session(*requests):
    return formats.weka("t", json.dumps(weka(*requests)).encode())


def times(trace, concurrency=1, **options):
    log, _ = sends(trace, Scenario(concurrency, None, 0), **options)
    return {blocks: time for time, _, blocks, _ in log}


def test_pauses_follow_replies_and_are_capped():
    trace = session(call(100, [1]), call(111, [1, 2]), call(111, range(3)), call(9999, range(4)))
    assert times(trace) == {1: 0, 2: 12, 3: 14, 4: 316}


def test_subagents_spawn_and_join():
    trace = session(
        marker(0, call(0, range(9))),  # no request spawned it
        call(0, [1]),
        marker(10, call(0, range(5)), call(4, range(6)), duration_ms=7000, status="completed"),
        marker(9, call(0, range(7)), call(200, range(8)), status="async_launched"),
        call(6, [1, 2]),
        call(10, [1, 2, 3]),
    )
    assert times(trace, reply_s=50) == {1: 0, 5: 52, 2: 55, 7: 58, 6: 105, 3: 155, 8: 307}


def test_a_subagent_with_absolute_times_is_joined_after_its_last_call():
    agent = marker(1, call(1, range(5)), call(100, range(6)), duration_ms=100_000)
    assert times(session(call(0, [1]), agent, call(10, [1, 2])))[2] == 11


def test_a_window_starts_midway_after_a_primer_and_recycles_lanes():
    trace = session(*(call(10 * i, range(i + 1)) for i in range(21)))
    (primer, *log), served = sends(trace, Scenario(1, 400, 0))
    assert primer[3] == 1 and 6 <= primer[2] <= 16 and log[0][2] == primer[2] + 1
    assert served == len(log) and 390 <= log[-1][0] <= 402
    assert next(entry for entry in log if entry[1] == 1)[2] == 1


def test_timed_traces_keep_their_times():
    rows = [
        {"timestamp": ms, "input_length": 512 * n, "output_length": 1, "hash_ids": [*range(n)]}
        for n, ms in enumerate([5000, 5000, 5000, 14_000], 1)
    ]
    trace = formats.mooncake("t", "\n".join(map(json.dumps, rows)).encode())
    assert times(trace) == {1: 0, 2: 0, 3: 0, 4: 9}


def test_hbm_evicts_old_tails_and_never_a_running_request():
    hbm, ids = Hbm(10), np.arange(20, dtype=np.int32)

    def serve(play, count):
        found = hbm.admit(play, ids[:count], 20, 1)
        hbm.finish(play, ids[:count], 1)
        return found

    assert [serve(0, 6), serve(1, 5), serve(0, 6), serve(1, 5)] == [0, 0, 4, 3]
    assert hbm.admit(1, ids[:6], 20, 1) == 5 and hbm.admit(0, ids[:6], 20, 1) is None
    hbm.finish(1, ids[:6], 1)
    assert [serve(2, 20), serve(2, 20)] == [0, 10]


def test_verification_sees_a_wrong_page(node):
    dram, ids = Dram(node.start("1MiB").path, 8), np.arange(8, dtype=np.int32)
    assert [dram.exchange(0, ids, 0), dram.exchange(0, ids, 3), dram.exchange(1, ids, 0)] == [
        0,
        5,
        0,
    ]
    assert (dram.pages_verified, dram.pages_wrong) == (5, 0)
    (node.path / "kvstore.arena").open("r+b", buffering=0).write(bytes(8))
    dram.exchange(0, ids, 0)
    assert (dram.pages_verified, dram.pages_wrong) == (13, 1)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_load_hides_behind_a_longer_prefill(name):
    cost = load_profile(name).prefill_s
    assert cost(8000, 142_000, 0) < cost(8000, 142_000, 142_000) < cost(8000, 142_000, 0) + 0.005
    assert 0.11 < cost(1, 142_000, 142_000) < 0.14 < 4 < cost(142_000, 0, 0)


def replay(*args):
    result = run("kvstore", "replay", "--json", *args)
    assert result.returncode == 0, result.stderr
    runs = json.loads(result.stdout)["runs"]
    for entry in runs:
        assert sum(entry["tokens_from"].values()) == entry["input_tokens"]
        assert (entry["timing"], entry["pages_wrong"]) == ("modelled", 0)
    return runs


def test_the_generated_replay_is_seeded_and_says_what_it_is():
    options = "--duration", 200, "--concurrency", "2,12"
    runs = replay(*options)
    assert [(r["concurrency"], r["setup"]) for r in runs] == [
        (2, "no-pool"),
        (2, "pool"),
        (12, "no-pool"),
        (12, "pool"),
    ]
    assert runs == replay(*options) != replay(*options, "--seed", 1)
    shown = run("kvstore", "replay", "--duration", 60, "--profile", "gqa", "--pool-size", "500GB")
    assert "synthetic" in shown.stderr and "TTFT p50, modelled" in shown.stdout


@needs_traces
@pytest.mark.parametrize(("kind", "file"), [("weka", ""), ("mooncake", "synthetic_trace.jsonl.gz")])
def test_a_whole_replay_with_room_for_everything_hits_the_ideal(kind, file):
    totals = json.loads((TRACES / "expected.json").read_text())[kind]
    expected = totals["files"][file] if file else totals["total"]
    without, pool = replay(
        TRACES / kind / file, "--whole", "--hbm-tokens", 300_000, "--pool-tokens", 10**10
    )
    sources = pool["tokens_from"]
    assert sources["hbm"] + sources["dram"] == pytest.approx(expected["ideal_hit_tokens"], rel=0.01)
    assert pool["requests"] == without["requests"] == expected["requests"]
    assert pool["pages_verified"] == sources["dram"] // (64 if kind == "weka" else 512) > 0
    assert pool["ttft_s"]["p50"] < without["ttft_s"]["p50"]


@needs_traces
def test_a_larger_pool_recomputes_less():
    def recomputed(entry):
        return entry["tokens_from"]["recompute"] / entry["input_tokens"]

    small, large = (replay(TRACES / "weka", "--pool-tokens", n) for n in (1_200_000, 20_000_000))
    assert small[0] == large[0] and recomputed(large[0]) > recomputed(small[1]) > recomputed(
        large[1]
    )


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_replay_removes_its_daemon_and_pool(node, tmp_path, how):
    (tmp_path / "t.json").write_text(json.dumps(weka(call(0, range(900)), call(9, range(901)))))
    process = node.spawn("-m", "kvstore", "replay", tmp_path, "--duration", 5000)
    eventually(lambda: psutil.Process(process.pid).children(), 60)
    (daemon,) = psutil.Process(process.pid).children()
    eventually(lambda: "--pool" in daemon.cmdline())
    pool = Path(daemon.cmdline()[daemon.cmdline().index("--pool") + 1])
    eventually((pool / "kvstore.socket").exists)
    process.send_signal(how)
    assert process.wait(30) and "Traceback" not in process.stderr.read()
    eventually(lambda: not pool.exists())
    with suppress(psutil.NoSuchProcess):
        eventually(lambda: daemon.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--duration", "nan"], "--duration must be"),
        (["--whole", "--duration", 5], "without --whole"),
        (["--concurrency", "4,0"], "such as 8,32"),
        (["--hbm-tokens", 1, "--hbm-size", "1GB"], "not both"),
        (["--profile", "mla"], "give dsa, gqa or a TOML file"),
        (["--pool-tokens", 3], "cannot hold a page"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    result = run("kvstore", "replay", *options)
    assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr
