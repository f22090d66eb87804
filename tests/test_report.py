import csv
import json

import pytest
from click.testing import CliRunner

from kvstore import report
from kvstore.replay import results
from kvstore.replay.results import Live, Record, Result, Run, Scenario, Spread, Targets
from kvstore.report import cli
from kvstore.report.compare import Comparison

NAME = '=1+1</script><img src=x onerror="alert(1)"><a href="#">[red]&amp;%{x}{{7}}\x1b[2J;=2'


def level(setup, concurrency, interactivity, speed, sources=None, session="s", **more):
    ids = {"session": session, "play": 0, "agent": 0, "parent": None, "sent_s": 0}
    records = [
        Record(**ids, request=n, stage=stage, input_tokens=10, ttft_s=n, tokens_from={"hbm": 10})
        for n, stage in enumerate(["primer", *["measured"] * 5])
    ]
    fields = {
        "timing": "measured",
        "valid": True,
        "total_tokens_per_s": 10,
        "requests": 5,
        "input_tokens": 100,
        "tokens_from": sources or {"hbm": 60, "dram": 0, "recompute": 40},
        "ttft_s": Spread(3, 4.6, 4.96),
        "interactivity": interactivity,
        "total_tokens_per_gpu_s": speed,
        "records": records,
    }
    return Run(setup=setup, concurrency=concurrency, **fields | more)


def result(*runs, curve=(), **scenario):
    return Result(scenario=Scenario(**scenario), runs=list(runs), curve=list(curve), answer=["So."])


def named(name):
    """With that name wherever a result holds text."""
    runs = [
        level(name, 1, 9, 5, {name: 100}, name, limit=name, pool_bytes=2**30),
        level(name, 2, 5, 9, problems=[name], valid=False, failures={name: 1}, pool_bytes=2**31),
    ]
    scenario = Scenario(live=Live(url=name, model=name))
    parts = dict.fromkeys(("runs", "validation", "curve", "features"), runs)
    return Result(scenario=scenario, answer=[name], stopped=name, **parts)


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def command(tmp_path, saved, *options):
    folders = [str(results.save(each, tmp_path / name).parent) for name, each in saved.items()]
    done = CliRunner().invoke(cli.report, [*folders, "--out", tmp_path / "out", *options])
    assert done.exit_code == 0, done.exception
    return done.stdout


def test_the_frontier_has_only_valid_levels_that_nothing_beats():
    points = [(1, 50, 100), (2, 40, 90), (4, 30, 300), (8, 10, 500), (16, 8, 400)]
    runs = [level("a", *point) for point in points] + [level("a", 32, 5, 900, valid=False)]
    [series] = Comparison({"x": result(*runs)}).series
    assert series.frontier == [(10, 500), (30, 300), (50, 100)]
    assert [series.at(x) for x in (1, 20, 50, 51)] == [500, 400, 100, None]


@pytest.mark.parametrize(
    ("target", "more", "at", "ratio"),
    [
        (None, [], 20, 4),  # nothing is known of `a` below 20
        (None, [level("a", 9, 2, 1, valid=False)], 10, 5),  # now it is: it has no more to give
        (30, [], 30, 4),
        (45, [], 20, 4),  # `a` never reaches the target
    ],
)
def test_runs_are_compared_at_equal_interactivity(target, more, at, ratio):
    slow = [level("a", 1, 40, 100), level("a", 4, 20, 200), *more]
    fast = level("b", 1, 50, 200), level("b", 8, 10, 1000)
    before = result(*slow, targets=Targets(interactivity=target))
    [gain] = Comparison({"x": before, "y": result(*fast)}).gains()
    assert (gain["interactivity"], gain["ratio"]) == (at, ratio)


def test_a_setup_is_compared_with_its_namesake_and_only_if_both_have_a_valid_level():
    one = result(level("no-pool", 1, 9, 1), level("pool", 1, 9, 2))
    two = result(level("pool", 1, 9, 6), level("no-pool", 1, 9, 1, valid=False))
    both = Comparison({"x": one, "y": two})
    gains = [(gain["before"], gain["after"], gain["ratio"]) for gain in both.gains()]
    assert gains == [("x: pool", "y: pool", 3), ("x: no-pool", "y: no-pool", None)]
    assert "y: no-pool has no valid level" in both.answer()[-2]


def test_the_command_names_every_difference(tmp_path):
    live = Live(url="http://a", model="m")
    saved = {
        "one/run": result(level("a", 1, 9, None), seed=1, live=live, targets=Targets(gpu_busy=0)),
        "two/run": result(
            level("b", 1, 9, None, total_tokens_per_s=20), seed=2, max_context=9, live=live
        ),
    }
    said = json.loads(command(tmp_path, saved, "--json"))
    differences = {"seed": [1, 2], "max_context": [None, 9], "targets.gpu_busy": [0, 0.6]}
    assert said["differences"] == differences and len(said["results"]) == 2
    assert (said["unit"], said["gains"][0]["ratio"]) == ("tokens a second", 2)
    assert "differ in: seed, max_context, targets.gpu_busy." in command(tmp_path, saved)


def test_csv_keeps_unknown_apart_from_zero_and_has_every_source(tmp_path):
    blind = {"hbm": None, "dram": None, "recompute": None, "unknown": 100}
    tape = {"hbm": 0, "dram": 10, "tape": 90, "recompute": 0}
    report.write(result(level("a", 1, None, 5, blind), level("b", 1, 9, 5, tape)), tmp_path)
    names = "interactivity", "tokens_from.hbm", "tokens_from.tape", "ttft_s.p90", "gpu_busy"
    rows = [[row[name] for name in names] for row in table(tmp_path / "runs.csv")]
    assert rows == [["", "", "", "4.6", ""], ["9", "0", "90", "4.6", ""]]
    requests = table(tmp_path / "requests.csv")
    assert [row["setup"] for row in requests] == ["a"] * 6 + ["b"] * 6
    assert (requests[2]["ttft_s"], requests[2]["tokens_from.hbm"]) == ("2", "10")


def test_names_stay_text(tmp_path):
    said = command(tmp_path, {"[red]a": named(NAME), "=b": named("b")})
    assert "\x1b" not in said and "[red]a" in said and NAME.replace("\x1b", r"\x1b") in said
    assert "<img src=x" not in (tmp_path / "out/report.html").read_text()
    runs, requests = (table(tmp_path / "out" / name) for name in ("runs.csv", "requests.csv"))
    assert requests[0]["session"] == "'" + NAME.replace("\x1b", r"\x1b")
    assert not any(cell.startswith("=") for row in runs + requests for cell in row.values())


def test_a_run_that_stopped_before_any_level_has_a_page(tmp_path):
    page = report.write(result(), tmp_path).read_text()
    assert "So." in page and "Unknown: no request succeeded" in page
    assert "differ" not in command(tmp_path, {"a": result(), "b": result(level("b", 1, 9, 5))})
