import gzip
import json
import re

import pytest

from kvstore import BadInput
from kvstore.replay import reading, synthetic
from kvstore.replay.traces import summarize

from .support import TRACES, call, marker, needs_traces, run, weka

SESSION = json.dumps(weka(call(0, [1, 2]), call(5, [1, 2, 3], extra=10)), indent=1)
LINES = "".join(
    json.dumps({"timestamp": t, "input_length": n, "output_length": 3, "hash_ids": ids}) + "\n"
    for t, n, ids in [(0, 600, [7, 8]), (1000, 1100, [7, 8, 2**70]), (1000, 100, [7])]
)


def totals(*paths):
    summary = summarize(reading.read(reading.find(paths).items()))
    return [summary[name] for name in ("requests", "input_tokens", "ideal_hit_tokens")]


@needs_traces
def test_real_traces_match_the_expected_totals_file_by_file():
    for kind, expected in json.loads((TRACES / "expected.json").read_text()).items():
        found = json.loads(run("kvstore", "traces", TRACES / kind, "--json").stdout)
        assert found.items() >= expected["total"].items()
        assert found["files"].keys() == expected["files"].keys()
        for name, figures in expected["files"].items():
            assert found["files"][name].items() >= figures.items(), name


@pytest.mark.parametrize(
    ("text", "expected"),
    [(SESSION, [2, 330, 128]), (LINES, [3, 1800, 512])],
    ids=["weka", "mooncake"],
)
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.json", str.encode),
        ("T.JSONL.GZ", lambda text: gzip.compress(text.encode())),
        ("zipped.json", lambda text: gzip.compress(text.encode())),
        ("t.json", lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("t.json", lambda text: text.encode("utf-16")),
        ("t.json", lambda text: re.sub(r"(: \d+)", r"\1.0", text).encode()),
        ("t.json", lambda text: text.replace("{", '{"note": "x",').encode()),
    ],
)
def test_files_as_people_save_them(tmp_path, text, expected, name, save):
    (tmp_path / name).write_bytes(save(text))
    for other, data in (
        ("README.md", "hello"),
        ("totals.json", '{"requests": 3}'),
        ("._t.json", "\0"),
    ):
        (tmp_path / other).write_text(data)
    assert (
        totals(tmp_path) == totals(tmp_path / name) == totals(tmp_path, tmp_path / name) == expected
    )


def test_files_with_one_name_both_count(tmp_path):
    for folder in "a", "b":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "t.json").write_text(SESSION)
    assert totals(tmp_path) == [4, 660, 256]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SESSION[:-40], r"cut short at line \d+"),
        (SESSION[:10], "cut short at line 2"),
        (LINES[:-9], "line 3: .*truncated"),
        (gzip.compress(SESSION.encode())[:-20], r"cut short or damaged after \d+"),
        ("", "it is empty"),
        (SESSION.replace('"in": 128', '"in": -1'), r"requests\[0\].in"),
        (SESSION.replace('"in": 128', '"in": 640'), "2 hash_ids for 640 tokens"),
        (SESSION.replace('"out"', '"of"'), "needs `in`, `out`"),
        (json.dumps(weka(marker(1, marker(1, call(0, [1]))))), "no subagent among them"),
        ('{"x":' + "[" * 10**5, "recursion"),
    ],
    ids=range(10),
)
def test_a_damaged_file_is_named_with_the_place(tmp_path, data, cause):
    (tmp_path / "good.json").write_text(SESSION)
    (tmp_path / "bad.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    with pytest.raises(BadInput, match=f"bad.json: .*{cause}"):
        totals(tmp_path)


def test_size_is_limited_after_unzipping(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 2**20)
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(bytes(2**23)))
    with pytest.raises(BadInput, match="more than"):
        totals(tmp_path)


def test_a_folder_without_traces_is_an_error(tmp_path):
    result = run("kvstore", "traces", tmp_path)
    assert result.returncode == 1 and "found no traces" in result.stderr


def test_the_generated_workload_has_the_shape_of_agent_traffic():
    summary = summarize(synthetic.generate(0))
    medians = {name: values["p50"] for name, values in summary["distributions"].items()}
    shape = {"input_tokens": 142_000, "output_tokens": 444, "requests_per_trace": 43, "pause_s": 10}
    assert medians == pytest.approx(shape, rel=0.1) and summary["subagents"] > 50
    assert summary["ideal_hit_tokens"] / summary["input_tokens"] == pytest.approx(0.96, abs=0.005)
