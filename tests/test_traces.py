import gzip
import json
import re
from contextlib import nullcontext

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
        ("t.json", lambda text: text.replace("\n", "\r").encode()),
        ("t.json", lambda text: text.replace("{", '{"note": "é",').encode("cp1252")),
        ("t.json", lambda text: text.replace("{", '{"x": {"input_length": 1},').encode()),
        ("t.json", lambda text: text.replace("{", '{"x": {"requests": 1},').encode()),
        ("t.json", lambda text: text.replace("{", '{"x": "\\"' + "[" * 99 + '\\\\",').encode()),
        ("t.json", lambda text: ("[" + text.replace("}\n{", "},{") + "]").encode()),
    ],
)
def test_files_as_people_save_them(tmp_path, text, expected, name, save):
    (tmp_path / name).write_bytes(save(text))
    for other, data in (
        ("README.md", "hello"),
        ("totals.json", '{"requests": 3}'),
        ("config.json", '{"input_length": 3}'),
        ("list.json", "[1]"),
        ("._t.json", "\0"),
        (".ipynb_checkpoints/t.json", text),
    ):
        (tmp_path / other).parent.mkdir(exist_ok=True)
        (tmp_path / other).write_text(data)
    assert (
        totals(tmp_path) == totals(tmp_path / name) == totals(tmp_path, tmp_path / name) == expected
    )


def test_a_file_counts_once_however_it_is_reached(tmp_path):
    (tmp_path / "t.json").write_text(SESSION)
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(SESSION.encode()))
    (tmp_path / "latest.json").symlink_to("t.json")
    (tmp_path / "loop").symlink_to(".")
    assert totals(tmp_path, tmp_path / "loop" / "t.json") == [2, 330, 128]


def test_sessions_joined_in_one_file_share_no_blocks(tmp_path):
    (tmp_path / "all.jsonl").write_bytes((SESSION + "\n").encode("utf-8-sig") * 2)
    assert totals(tmp_path) == [4, 660, 256]


def test_an_id_after_another_prefix_is_another_block(tmp_path):
    calls = call(0, [1, 2]), call(1, [3, 4]), call(2, [1, 4]), call(3, [1, 4, 4])
    (tmp_path / "t.json").write_text(json.dumps(weka(*calls)))
    assert totals(tmp_path)[2] == 64 * (1 + 2)


@pytest.mark.parametrize(("depth", "read"), [(64, True), (65, False)])
def test_nesting_is_limited_exactly(tmp_path, monkeypatch, depth, read):
    monkeypatch.setattr(reading, "CHUNK", 7)
    extra = "[" * (depth - 1) + '"]["' + "]" * (depth - 1)
    (tmp_path / "t.json").write_text(SESSION.replace("{", f'{{"x": {extra},', 1))
    with nullcontext() if read else pytest.raises(BadInput, match="64 deep"):
        assert totals(tmp_path) == [2, 330, 128]


def test_names_reach_the_terminal_as_text(tmp_path):
    (tmp_path / "\x1b[2J\udcff.json").write_text(SESSION)
    assert [t.name for t in reading.read(reading.find([tmp_path]).items())] == [
        r"\x1b[2J\udcff.json"
    ]
    (tmp_path / "\x1b[2J\udcff.json").write_text("")
    with pytest.raises(BadInput, match=re.escape(r"\x1b[2J\udcff.json: it is empty")):
        totals(tmp_path)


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
        ('{"x":' + "[" * 10**5, "nest more than 64 deep"),
        (SESSION.replace('"t": 5', '"t": NaN'), "line 16: JSON is malformed"),
        ("\r\n" + LINES.replace("1100", "-1").replace("\n", "\r\n"), "line 3: .*input_length"),
        (SESSION + SESSION.replace('"in": 128', '"in": 640'), "session 2: .*2 hash_ids"),
        (gzip.compress(SESSION.encode())[:-8] + bytes(8), "damaged after .*CRC"),
    ],
    ids=range(14),
)
def test_a_damaged_file_is_named_with_the_place(tmp_path, data, cause):
    (tmp_path / "good.json").write_text(SESSION)
    (tmp_path / "bad.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    with pytest.raises(BadInput, match=f"bad.json: .*{cause}"):
        totals(tmp_path)


def test_size_is_limited_after_unzipping(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 2**20)
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(bytes(2**23)))
    with (tmp_path / "sparse.json").open("wb") as file:
        file.truncate(2**36)
    for path in tmp_path.iterdir():
        with pytest.raises(BadInput, match="more than 1 MiB"):
            totals(path)


def test_a_folder_without_traces_is_an_error(tmp_path):
    result = run("kvstore", "traces", tmp_path)
    assert result.returncode == 1 and "found no traces" in result.stderr


def test_the_generated_workload_has_the_shape_of_agent_traffic():
    summary = summarize(synthetic.generate(0))
    medians = {name: values["p50"] for name, values in summary["distributions"].items()}
    shape = {"input_tokens": 142_000, "output_tokens": 444, "requests_per_trace": 43, "pause_s": 10}
    assert medians == pytest.approx(shape, rel=0.1) and summary["subagents"] > 50
    assert summary["ideal_hit_tokens"] / summary["input_tokens"] == pytest.approx(0.96, abs=0.005)
