"""The live client, against a mock server."""

import asyncio
import json
import signal
import time

import pytest
from aiohttp import web

from kvstore.replay import results, scrape
from kvstore.replay.prompts import Prompts
from kvstore.replay.session import Play

from .mock_engine import MockEngine
from .replays import growing, invoke, replay
from .support import call, eventually
from .test_replay import session

KEY = "sk-not-a-real-key"


def live(engine, traces, *options, **more):
    with engine.serving() as url:
        return replay(traces, "--url", f"{url}/v1/", *options, **more)


def test_prompts_are_exact_and_share_just_their_blocks():
    trace = session(call(0, [1, 2, 3], 20), call(1, [1, 2, 3], 20), call(2, [1, 4]), call(3, [], 3))

    def prompts(number=0, marker=0, seed=0):
        play, maker = Play(number, 0, trace), Prompts(seed, 50_000)
        return [json.loads(maker.json(play, request, marker)) for request in trace.requests]

    def shared(one, other):
        return next(i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)

    first, again, fork, _ = every = prompts()
    assert every == prompts() and [len(each) for each in every] == [212, 212, 128, 3]
    assert (shared(first, again), shared(first, fork)) == (192, 64)
    assert 100 <= min(first) < 10_000 < max(first) < 50_000 and prompts(seed=1)[0][8:] != first[8:]
    for other in prompts(number=1)[0], prompts(marker=1)[0]:
        assert shared(first, other) == 0 and other[8:] == first[8:]


@pytest.mark.parametrize(
    ("kind", "sources", "queue"),
    [
        ("sglang", {"hbm": 7 * 16, "dram": 3136 - 7 * 16, "recompute": 744}, 3),
        ("connector", {"hbm": 0, "dram": 3136, "recompute": 744}, None),
        ("vllm", {"hbm": 3136, "dram": 0, "recompute": 744}, 3),
        ("openai", {"hbm": None, "dram": None, "cached": 3136, "recompute": 744}, None),
        ("silent", {"hbm": None, "dram": None, "recompute": None, "unknown": 3880}, None),
    ],
)
def test_sources_and_queue_depth_are_the_servers_or_unknown(tmp_path, kind, sources, queue):
    result = live(engine := MockEngine(kind), growing(tmp_path), "--whole", "--concurrency", "1,2")
    for run in result["runs"]:  # none hits what the rung before it left
        assert run["tokens_from"] == sources and run["reusable_tokens"] == 3136
        assert (run["queue_depth"] and run["queue_depth"]["mean"]) == queue
        assert (run["timing"], run["requests"], run["output_tokens"]) == ("measured", 8, 80)
        assert run["gpu_busy"] is run["total_tokens_per_gpu_s"] is run["pages_verified"] is None
        assert 0 < run["ttft_s"]["p50"] < run["e2e_s"]["p50"]
    assert len(engine.bodies) == 4 + 8 + 8
    assert all(body["ignore_eos"] and body["model"] == "m" for body in engine.bodies)


def test_only_a_marker_makes_two_replays_send_the_same_prompts(tmp_path):
    def prompts(*options):
        live(engine := MockEngine(), growing(tmp_path, requests=2), "--whole", *options)
        return [body["prompt"] for body in engine.bodies]

    assert prompts("--marker", "a") == prompts("--marker", "a") and prompts() != prompts()


def events(*lines):
    return web.Response(text="".join(f"data: {line}\n\n" for line in lines))


def test_failures_keep_their_classes_and_the_key_stays_secret(tmp_path):
    token = '{"choices": [{"text": "x"}]}'
    faults = [
        ("timeout", lambda: asyncio.sleep(60)),
        ("refused", lambda: web.Response(status=429, text=f"\x1b[2J[red]bad key {KEY}")),
        ("refused", lambda: web.Response(status=307, headers={"Location": "/v1/completions"})),
        ("context_overflow", lambda: web.Response(status=400, text="maximum context length is 9")),
        ("server_error", lambda: web.Response(status=500)),
        ("server_error", lambda: events(token)),
        ("server_error", lambda: events(token, '{"error": {"message": "no"}}', "[DONE]")),
        ("wrong_data", lambda: events("{", "[DONE]")),
        ("wrong_data", lambda: events(token, '{"usage": {"prompt_tokens": 1}}', "[DONE]")),
    ]
    engine = MockEngine(fault=lambda n, _: faults[n - 5][1]() if 5 <= n < 5 + len(faults) else None)
    options = "--whole", "--concurrency", "1,2", "--timeout", 2, "--scale", 0.01, "--out", tmp_path
    traces = growing(tmp_path / "t", requests=12, blocks=100)
    bad, good = live(engine, traces, *options, env={"OPENAI_API_KEY": KEY})["runs"]
    assert (bad["success_rate"], bad["valid"], good["success_rate"]) == (0.25, False, 1)
    records = results.load(tmp_path).runs[0].records
    assert [record.failure for record in records] == [*(name for name, _ in faults), *[None] * 3]
    assert list(bad["failures"].values()) == [1, 2, 1, 3, 2] and "\x1b" not in records[1].error
    assert engine.keys == {f"Bearer {KEY}"}
    assert not any(KEY in file.read_text() for file in tmp_path.iterdir() if file.is_file())


def test_a_failed_validation_stops_the_replay_and_a_failed_primer_its_level(tmp_path):
    def failing(number):
        return MockEngine(fault=lambda n, _: web.Response(status=500) if n == number else None)

    options = growing(tmp_path, pause=0.01), "--duration", 0.3, "--concurrency", "1,2"
    result = live(engine := failing(2), *options, status=1)
    assert "validation" in result["stopped"] and not result["runs"] and len(engine.bodies) == 2
    first, second = live(failing(5), *options, "--warmup", 0)["runs"]
    assert "a primer failed" in first["problems"][0] and first["failures"]["server_error"] == 1
    assert first["requests"] == 0 < second["requests"]


def test_a_server_that_is_gone_and_a_password_in_the_url(tmp_path):
    with MockEngine().serving() as url:
        refused = invoke(growing(tmp_path), "--url", url.replace("//", f"//user:{KEY}@"))
    assert refused.exit_code and KEY not in refused.output
    assert "check --url" in invoke(tmp_path, "--url", url).stderr
    result = replay(tmp_path, "--url", url, "--model", "m", status=1)
    assert result["validation"][0]["failures"]["refused"] == 1


def test_a_lagging_client_marks_its_run(tmp_path, monkeypatch):
    make = Prompts.json
    monkeypatch.setattr(Prompts, "json", lambda *args: time.sleep(0.3) or make(*args))
    (run,) = live(MockEngine(), growing(tmp_path, requests=2), "--whole")["runs"]
    assert run["client_lag_s"]["p99"] > 0.1 and "replayer" in run["limit"] and not run["valid"]


def test_counters_that_went_back_or_were_not_read_are_unknown():
    before, after = (scrape.parse(f"vllm:kvstore_loaded_bytes_total {n}\nother 1") for n in (5, 9))
    pairs = (before, after), (after, before), ({}, after), (before, {})
    assert [scrape.growth(*pair, "link_bytes") for pair in pairs] == [4, None, None, None]


def test_ctrl_c_saves_the_finished_levels(node, tmp_path):
    engine = MockEngine(fault=lambda n, _: asyncio.sleep(60) if n > 4 else None)
    with engine.serving() as url:
        options = "--url", url, "--whole", "--concurrency", "1,2", "--out", tmp_path
        process = node.spawn("-m", "kvstore", "replay", growing(tmp_path / "t", 1, 2), *options)
        eventually(lambda: len(engine.bodies) == 5, 60)
        assert results.load(tmp_path).runs
        process.send_signal(signal.SIGINT)
        shown, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and "concurrency 1" in shown and "Traceback" not in errors
    result = results.load(tmp_path)
    assert result.stopped == "interrupted" and [run.requests for run in result.runs] == [2]
    node.children.clear()
    assert "already has a result.json" in invoke(*options).stderr


def test_the_answer_claims_no_more_than_the_server_showed(tmp_path):
    usage = '{"usage": {"completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 64}}}'
    engine = MockEngine("sglang", lambda *_: events('{"choices": [{}]}', usage, "[DONE]"))
    result = live(engine, growing(tmp_path, requests=2), "--whole", "--concurrency", 512)
    (run,) = result["runs"]
    assert run["tokens_from"]["cached"] == 128 and "ignore_eos" in run["problems"][0]
    assert "At 1 agent," in result["answer"][0]
