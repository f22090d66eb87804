import asyncio
import io
import json
import signal
import tomllib
import weakref
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvstore import BadInput, Client
from kvstore.replay import cli, formats, metrics, results
from kvstore.replay.clock import VirtualLoop, complete, now
from kvstore.replay.dram import Dram
from kvstore.replay.engine import Job, Parts, Rank
from kvstore.replay.fit import fitted
from kvstore.replay.hbm import Hbm
from kvstore.replay.modelled import Model
from kvstore.replay.player import Player
from kvstore.replay.profile import SHIPPED, Costs, load_profile
from kvstore.replay.results import Live, Modelled, Rates, Record, Result, Scenario, Targets
from kvstore.replay.workload import Workload

from .replays import growing, invoke, replay
from .support import TRACES, call, eventually, marker, needs_traces, weka


class Fixed:
    """A target of known latency. It logs (time, play, blocks, tokens asked for, stage)."""

    def __init__(self, latency):
        self.latency, self.log = latency, []

    async def serve(self, play, request, output, record):
        self.log.append((round(now()), play.number, len(request.blocks), output, record.stage))
        await asyncio.sleep(seconds := self.latency(now()))
        record.ttft_s, record.tokens_from = seconds / 2, {"recompute": request.input_tokens}
        record.ended(seconds, output)

    @asynccontextmanager
    async def measuring(self):
        yield


def loaded(*traces, context=None, scale=1):
    return Workload(traces, io.BytesIO(), context, scale)


def played(trace, latency=lambda time: 2, lanes=1, context=None, **scenario):
    scenario = Scenario(**{"system_idle_s": 1e6} | scenario)
    workload = loaded(trace, context=context, scale=scenario.scale)
    player, target = Player(workload, scenario, lanes, lambda done: None), Fixed(latency)
    complete(player.play(target), VirtualLoop)
    return target.log, metrics.judged(metrics.summarize(player, "s", "modelled"), scenario.targets)


def session(*requests):
    return formats.weka("t", json.dumps(weka(*requests)).encode())


def steady(requests=41):
    return session(*(call(10 * i, range(i + 1)) for i in range(requests)))


def times(trace, reply_s=2, **options):
    return {entry[2]: entry[0] for entry in played(trace, lambda time: reply_s, **options)[0]}


def test_pauses_follow_replies_and_idle_time_is_capped():
    calls = call(100, [1]), call(111, [1, 2]), call(111, range(3)), call(9999, range(4))
    assert times(session(*calls)) == {1: 0, 2: 12, 3: 14, 4: 316}
    assert times(session(*calls), system_idle_s=5) == {1: 0, 2: 7, 3: 9, 4: 16}


def test_a_session_is_not_idle_while_a_background_call_runs():
    agent = marker(1, call(1, range(5)), status="async_launched")
    trace = session(call(0, [1]), agent, call(1, [1, 2]), call(9000, range(3)))
    trace.requests[2].joins.clear(), trace.requests[3].joins.clear()
    log, _ = played(trace, lambda time, each=iter([1, 1000, 1, 1]): next(each))  # noqa: B008
    assert [(time, blocks) for time, _, blocks, *_ in log] == [(0, 1), (1, 5), (1, 2), (1301, 3)]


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


def test_the_context_cap_drops_requests_and_keeps_the_others_times_and_joins():
    agent = marker(9, call(0, range(3)), call(5, range(50)), duration_ms=8000, status="completed")
    trace = session(call(0, [1]), agent, call(10, range(40)), call(21, [1, 2]))
    assert times(trace, reply_s=50, context=64 * 30) == {1: 0, 3: 50, 2: 100}
    with pytest.raises(BadInput, match="--max-context 5"):
        loaded(steady(), context=5)


def test_a_window_follows_a_primer_and_a_warm_up_and_recycles_lanes():
    log, run = played(steady(), duration_s=400)
    assert log != played(steady(), duration_s=400, seed=1)[0]
    first = log[0][2]
    assert 11 <= first <= 31
    assert log[:11] == [(2 * i, 0, first + i, 1, "warmup" if i else "primer") for i in range(11)]
    assert log[11][0] == 22 + 9 and log[11][3:] == (10, "measured")
    assert run.requests == len(log) - 11 and 410 <= log[-1][0] <= 422
    assert next(entry for entry in log if entry[1] == 1)[2] == 1
    assert run.sessions == pytest.approx(run.requests / 41)
    assert [record.parent for record in run.records[:2]] == [first - 2, first - 1]


def test_timed_traces_keep_their_times():
    rows = [
        {"timestamp": ms, "input_length": 512 * n, "output_length": 1, "hash_ids": [*range(n)]}
        for n, ms in enumerate([5000, 5000, 5000, 14_000], 1)
    ]
    trace = formats.mooncake("t", "\n".join(map(json.dumps, rows)).encode())
    assert times(trace) == {1: 0, 2: 0, 3: 0, 4: 9}


@pytest.mark.parametrize("scale", [0.5, 0.3, 0.01])
def test_scaling_keeps_the_reuse(scale):
    def trace():
        return session(call(0, range(900), 7), call(101, [*range(500), *range(1000, 1400)], 9))

    before, (first, second) = trace(), (after := _only(loaded(trace(), scale=scale))).requests
    assert after.ideal_hit_tokens() == pytest.approx(before.ideal_hit_tokens() * scale, abs=32)
    assert first.input_tokens == round(before.requests[0].input_tokens * scale)
    assert len(set(first.blocks)) == len(first.blocks) and second.pause == pytest.approx(
        100 * scale
    )


def _only(workload):
    return workload.load(*workload.entries)


def test_only_the_sessions_being_played_are_in_memory():
    workload, alive, most = loaded(*(steady(3) for _ in range(40))), weakref.WeakSet(), []

    class Watching(Fixed):
        async def serve(self, play, *rest):
            alive.add(play.trace), most.append(len(alive))
            await super().serve(play, *rest)

    player = Player(workload, Scenario(), 2, lambda done: None)
    complete(player.play(Watching(lambda time: 1)), VirtualLoop)
    assert len(most) == 120 and max(most) <= 3


def test_rates_and_costs():
    trace, rates = [call(0, [1], api_time=0)], Rates(host=8, gpu=1, storage=4)
    options = {"duration_s": 101.5, "warmup_requests": 0, "gpus": 2, "node_gpus": 8}
    _, run = played(session(*trace), rates=rates, **options)
    assert (run.requests, run.itl_s.p90, run.interactivity) == (51, 1 / 9, 9)
    tokens, cost = 51 * 64 + 505, 5 * 101.5 / 3600  # half of the last reply is late
    assert run.total_tokens_per_gpu_s == pytest.approx(tokens / 101.5 / 2)
    assert run.cost_per_million_tokens == pytest.approx(cost / tokens * 1e6)
    assert run.cost_per_session == pytest.approx(cost / 51)
    _, run = played(session(*trace), rates=Rates(host=8, gpu=1), **options)
    assert run.cost_per_million_tokens is run.cost_per_session is None


def test_a_level_is_valid_only_if_it_is_stable_and_meets_its_targets():
    def problems(latency, **targets):
        return played(steady(), latency, 4, duration_s=900, targets=Targets(**targets))[1].problems

    assert problems(lambda time: 2, ttft_p90_s=1, interactivity=8) == []
    assert problems(lambda time: 4, ttft_p90_s=1, interactivity=8) == [
        "p90 TTFT is 2.00 s, above 1 s",
        "interactivity is 4.5 tokens/s, below 8",
    ]
    assert "unstable" in problems(lambda time: 0.1 + time / 50)[0]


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


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 5)), max_size=30))
def test_hbm_is_a_plain_lru_of_pages(visits):
    hbm, plain = Hbm(9), []
    for play, shared, own in visits:
        ids = [*range(shared), *range(10 * shared + 10, 10 * shared + 10 + own)]
        pages, array = [(play, i) for i in ids], np.array(ids, np.int32)
        assert hbm.admit(play, array, 50, 0) == sum(page in plain for page in pages)
        hbm.finish(play, array, 0)
        plain = [*pages, *(page for page in plain if page not in pages)][:9]
        assert set(hbm._plays) == {play for play, _ in plain} and len(hbm._visits) <= 9


def test_verification_sees_a_wrong_page(node):
    dram, ids = Dram(Client(node.start("1MiB").path, 20), 8), np.arange(8, dtype=np.int32)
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
    costs = Costs(load_profile(name), 8, 1)
    assert 0 < costs.load_s(142_000, costs.prefill_s(8000, 142_000)) < 0.005
    assert 0.11 < costs.load_s(142_000, 0) < 0.14 < 4 < costs.prefill_s(142_000, 0)


def test_the_generated_replay_is_seeded_and_says_what_it_is():
    options = "--duration", 60, "--warmup", 1, "--concurrency", 6, "--pool-size", "30GB", "--json"
    first, again = invoke(*options), invoke(*options)
    assert first.stdout == again.stdout and "synthetic" in first.stderr
    runs = json.loads(first.stdout)["runs"]
    assert [(r["concurrency"], r["setup"], r["timing"]) for r in runs] == [
        (6, setup, "modelled") for setup in ("no-pool", "pool")
    ]


def recomputed(run):
    return run["tokens_from"]["recompute"] / run["input_tokens"]


def test_each_feature_shows_its_gain_and_the_curve_its_smallest_pool(tmp_path):
    options = f"""{growing(tmp_path / "t", requests=100, blocks=500, pause=3)} --concurrency 8
        --duration 60 --warmup 0 --tp 4 --dp 2 --routing round-robin --hbm-tokens 90000
        --pool-tokens 100000,600000 --restart-at 30 --host-cache --features --ttft-target 2
        --out {tmp_path}"""
    result = replay(*options.split())
    none, host, pool = result["runs"]
    without = {run["setup"].split()[1]: run for run in result["features"]}
    assert min(recomputed(none), recomputed(host)) > recomputed(pool)
    for name in "dedup", "sharing", "restart":
        assert recomputed(without[name]) > 1.3 * recomputed(pool), name
    assert without["layer-wise"]["ttft_s"]["p50"] > 1.2 * pool["ttft_s"]["p50"]
    assert recomputed(result["curve"][0]) > recomputed(result["curve"][1]) == recomputed(pool)
    assert result["smallest_pool_bytes"] == {"8": 600_000 * 48068}
    assert none["limit"].startswith("cache capacity") and not none["valid"]
    assert pool["link_bytes"] == pool["tokens_from"]["dram"] * 48068 * 4
    for run in results.load(tmp_path).runs:
        assert len(run.measured) == run.requests
        for r in run.records:
            assert r.queue_s + r.load_s + r.prefill_s + r.decode_s == pytest.approx(r.e2e_s)


def modelled(profile="gqa", tp=8, dp=1, **options):
    made = load_profile(profile) if isinstance(profile, str) else profile
    return Modelled(profile=msgspec.to_builtins(made), tp=tp, dp=dp, pool_tokens=[10**6], **options)


def on_model(settings, lanes=4, setup="no-pool", duration_s=200):
    workload = loaded(session(*(call(3 * i, range(200 + i * i)) for i in range(30))))
    player = Player(workload, Scenario(duration_s=duration_s), lanes, lambda done: None)
    return Model(workload, settings).run(player, setup)


def test_affinity_keeps_hits_in_hbm_and_a_restart_loses_host_caches():
    def lost(**options):
        run = on_model(modelled(tp=4, dp=2, hbm_tokens=10**6, **options), setup="host-cache")
        assert run.success_rate == 1
        return run.reusable_tokens - run.tokens_from["hbm"] - run.tokens_from["dram"]

    assert lost() == 0 < min(lost(routing="round-robin"), lost(restart_at_s=50, restart_s=5))


def stepped(*requests, **changes):
    """The times of the first token and the end of each (sent, input, output), on an engine whose
    steps take 1 s, and a prefill's 1 s more for each 64 tokens."""
    work = {"flops_per_s": 64, "flops_per_token": 1, "flops_per_pair": 0, "dense_bytes": 0}
    steps = {"prefill_step_s": 1, "decode_step_s": 1, "decode_bytes_per_token": 0}
    profile = replace(load_profile("gqa"), **work, **steps, prefill_batch_tokens=256, **changes)
    parts = Parts(Costs(profile, 1, 1), 64, 10**6, True, 1, lambda *_: {}, lambda *_: None)

    async def send(rank, number, sent, tokens, output):
        await asyncio.sleep(sent)
        place = {"session": "", "play": number, "agent": 0, "request": 0, "parent": None}
        record = Record(**place, stage="measured", sent_s=sent, input_tokens=tokens)
        ids, play = np.arange(tokens // 64, dtype=np.int32), SimpleNamespace(number=number)
        rank.add(job := Job("", play, ids, len(ids), 1, output, record, now(), asyncio.Future()))
        await job.reply
        return round(sent + record.ttft_s, 6), round(sent + record.e2e_s, 6)

    async def play():
        running = asyncio.create_task((rank := Rank(parts, [])).run())
        times = await asyncio.gather(*(send(rank, i, *each) for i, each in enumerate(requests)))
        running.cancel()
        return times

    return complete(play(), VirtualLoop)


def test_waiting_requests_share_a_step_and_a_long_one_takes_several():
    assert stepped((0, 64, 1), (0, 64, 1), (0, 512, 1)) == [(5, 5), (5, 5), (13, 13)]


def test_a_request_joins_the_next_step_but_one_and_decodes_go_on_only_in_mixed_steps():
    requests = (0, 64, 6), (2.5, 64, 1)
    assert stepped(*requests) == [(2, 9), (6, 6)]
    assert stepped(*requests, mixed_steps=True) == [(2, 8), (6, 6)]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_fit_recovers_the_costs_of_a_run(engine):
    known = modelled(replace(load_profile("gqa"), mixed_steps=engine == "vllm"), hbm_tokens=10**6)
    live = Scenario(live=Live(url="", model="m", engine=engine, hbm_tokens=10**6), gpus=8)
    runs = [on_model(known, lanes) for lanes in (1, 4)]
    profile = fitted(Result(scenario=live, runs=runs), load_profile("dsa"))
    assert Costs(profile, 8, 1).hbm_tokens == 10**6 and profile.mixed_steps == (engine == "vllm")
    truth, guess = on_model(known, 6), on_model(modelled(profile, hbm_tokens=10**6), 6)
    for figure in "ttft_s", "e2e_s":
        assert getattr(guess, figure).p50 == pytest.approx(getattr(truth, figure).p50, rel=0.1)
    with pytest.raises(BadInput, match="a fit needs 12"):
        fitted(Result(scenario=live, runs=[]), profile)


@pytest.mark.parametrize(
    ("name", "fields", "options"),
    [
        ("gqa", {"num_hidden_layers": 80, "num_key_value_heads": 8}, []),
        (
            "dsa",
            {"num_hidden_layers": 61, "kv_lora_rank": 512, "index_head_dim": 128},
            ["--kv-dtype", "fp8"],
        ),
    ],
)
def test_page_sizes_from_a_config_are_those_of_the_shipped_profiles(
    tmp_path, name, fields, options
):
    common = {"hidden_size": 8192, "num_attention_heads": 64, "qk_rope_head_dim": 64}
    config = {"dtype": "bfloat16", "text_config": common | fields}
    (tmp_path / "config.json").write_text(json.dumps(config))
    other = next(each for each in SHIPPED if each != name)
    made = tomllib.loads(invoke(other, "--config", tmp_path, *options, command=cli.profile).stdout)
    for field in "layers", "kv_bytes_per_token", "kv_shards", "decode_bytes_per_token":
        assert made[field] == getattr(load_profile(name), field)


def test_an_engine_on_some_gpus_gets_their_share_of_dram(tmp_path):
    options = "--whole", "--profile", "gqa", "--tp", 4, "--node-dram", "64GiB"
    shown = invoke(growing(tmp_path), *options).stdout
    assert f"the pool {2**35 // 327680:,} (32 GiB)" in shown and "TTFT p50, modelled" in shown


def test_lower_tiers_serve_what_a_pool_lacks_and_packing_makes_it_larger():
    small = {"nodes": 2, "routing": "round-robin", "disk_tokens": 10**7, "cluster_tokens": 10**7}
    settings = msgspec.structs.replace(modelled(**small), pool_tokens=[40_000])
    run = on_model(settings, 3, "pool+tiers", 30)
    found = run.tokens_from
    assert min(found["dram"], found["disk"], found["remote"]) > 0 == run.pages_wrong
    assert run.input_tokens - found["recompute"] == run.reusable_tokens
    settings.nodes, settings.profile["packing"] = 1, 10
    run = on_model(settings, 3, "pool", 30)
    assert run.tokens_from["dram"] == run.reusable_tokens == round(run.link_bytes / 32768)


def test_a_result_of_the_first_format_still_opens(tmp_path):
    """Never regenerate the file: it stands for results that users have saved."""
    pinned = Path(__file__).with_name("result-1.json")
    old, result = json.loads(pinned.read_text()), results.load(pinned)

    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        return all(map(within, old, new)) if isinstance(old, list) else old == new

    assert within(old, json.loads(results.save(result, tmp_path).read_text()))
    old["runs"][0]["input_tokens"] += 1
    for text, cause in [
        (json.dumps(old), "tokens_from sums to"),
        ('{"format": 2}', "has format 2"),
        ('{"format": 1, "runs": [', "truncated"),
        ('{"x":' + "[" * 10**5, "recursion"),
    ]:
        (tmp_path / results.FILE).write_text(text)
        with pytest.raises(BadInput, match=cause):
            results.load(tmp_path)


@needs_traces
@pytest.mark.parametrize(("kind", "file"), [("weka", ""), ("mooncake", "synthetic_trace.jsonl.gz")])
def test_a_whole_replay_with_room_for_everything_hits_the_ideal(kind, file):
    totals = json.loads((TRACES / "expected.json").read_text())[kind]
    expected = totals["files"][file] if file else totals["total"]
    without, pool = replay(
        TRACES / kind / file, "--whole", "--hbm-tokens", 300_000, "--pool-tokens", 10**10
    )["runs"]
    sources = pool["tokens_from"]
    assert sources["hbm"] + sources["dram"] == pytest.approx(expected["ideal_hit_tokens"], rel=0.01)
    assert pool["reusable_tokens"] == pytest.approx(expected["ideal_hit_tokens"], rel=0.001)
    assert pool["requests"] == without["requests"] == expected["requests"]
    assert pool["pages_verified"] == sources["dram"] // (64 if kind == "weka" else 512) > 0
    assert pool["ttft_s"]["p50"] < without["ttft_s"]["p50"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_replay_removes_its_daemon_and_pool(node, tmp_path, how):
    (tmp_path / "t.json").write_text(json.dumps(weka(call(0, range(900)), call(9, range(901)))))
    process = node.spawn("-m", "kvstore", "replay", tmp_path, "--duration", 5000, "--concurrency=1")
    pools = {}

    def serving():
        """The first daemon is the validation rung's, which is soon over."""
        for child in psutil.Process(process.pid).children():
            with suppress(psutil.NoSuchProcess, ValueError):
                pools[child] = Path((line := child.cmdline())[line.index("--pool") + 1])
        return len(pools) == 2 and ([*pools.values()][1] / "kvstore.socket").exists()

    eventually(serving, 60)
    daemon, pool = pools.popitem()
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
        (["--scale", "nan"], "not a number"),
        (["--tp", 1], "the weights take 671 GB"),
        (["--dp", 2, "--tp", 8, "--node-gpus", 8], "uses 16 GPUs"),
        (["--restart-at", 3600], "not within the window"),
        (["--label", "x"], "--label needs --url"),
        (["--url", "http://127.0.0.1:1", "--tp", 2], "--tp does not go with --url"),
        (["--url", "127.0.0.1:1"], "must look like"),
    ],
)
def test_bad_options_name_their_cause(options, cause, tmp_path):
    result = invoke(growing(tmp_path), *options)
    assert result.exit_code and cause in result.stderr
