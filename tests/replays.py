"""Running the replayer in tests."""

import json
from concurrent.futures import ThreadPoolExecutor

from click.testing import CliRunner

from kvstore.replay import cli, results

from .support import call, eventually, weka


def invoke(*args, command=cli.replay, env=None):
    return CliRunner().invoke(command, list(map(str, args)), env=env, catch_exceptions=False)


def replay(*args, status=0, env=None):
    done = invoke("--json", *args, env=env)
    assert done.exit_code == status, done.stderr
    result = json.loads(done.stdout)
    for run in result["runs"]:
        assert sum(filter(None, run["tokens_from"].values())) == run["input_tokens"]
        assert not run["pages_wrong"]
    return result


def growing(folder, sessions=1, requests=8, blocks=4, pause=0.0, extra=5):
    """Sessions in which each prompt extends the one before by a block."""
    folder.mkdir(exist_ok=True)
    for name in range(sessions):
        calls = [call(pause * i, range(blocks + i), extra, 0) for i in range(requests)]
        (folder / f"{name}.json").write_text(json.dumps(weka(*calls)))
    return folder


def with_tokenizer(model):
    """SGLang's OpenAI endpoint needs one, even for prompts of token ids."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(512)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(model)
    return model


def check_a_live_replay_agrees_with_the_daemon(server, node, folder):
    """Four sessions take turns, and their prompts do not all fit in the server's own cache."""
    traces = growing(folder / "traces", sessions=4, requests=3, blocks=56, pause=4)
    options = "--whole", "--concurrency", 4, "--scale", 0.25, "--pool", node.path
    url = f"http://127.0.0.1:{server.port}"
    (run,) = replay(traces, "--url", url, *options)["runs"]
    found = run["tokens_from"]
    assert (run["requests"], run["success_rate"], run["output_tokens"]) == (12, 1, 24)
    assert found["dram"] == run["daemon_tokens"] > 0 and run["link_bytes"] == found["dram"] * 2048
    assert 0.5 * run["reusable_tokens"] < found["hbm"] + found["dram"] <= run["reusable_tokens"]
    assert run["queue_depth"] is not None
    too_long = growing(folder / "long", requests=1, blocks=100)
    (check,) = replay(too_long, "--url", url, status=1)["validation"]
    assert check["failures"]["context_overflow"] == 1, check["problems"]


def check_the_daemon_is_replaced_under_a_live_replay(server, node, folder):
    """Every session's last request must hit as much as it does with one daemon throughout."""
    traces = growing(folder / "longer", sessions=4, requests=6, blocks=56, pause=6)
    options = (
        "--whole",
        "--concurrency",
        4,
        "--scale",
        0.25,
        "--url",
        f"http://127.0.0.1:{server.port}",
    )

    def last_requests(name):
        (run,) = replay(traces, *options, "--out", folder / name)["runs"]
        assert (run["requests"], run["success_rate"]) == (24, 1)
        records = results.load(folder / name).runs[0].records
        return [record.tokens_from for record in records if record.request == 5]

    def replace(pages):
        eventually(lambda: node.status().pages >= pages, 300)
        node.daemon.terminate()
        node.daemon.wait()
        node.start("64MiB")

    with ThreadPoolExecutor(1) as thread:
        before = node.status().pages
        control, after = last_requests("control"), node.status().pages
        replaced = thread.submit(replace, after + (after - before) * 3 // 4)
        found = last_requests("replaced")
        replaced.result()
    assert [each["recompute"] for each in found] == [each["recompute"] for each in control]
    assert sum(each["dram"] for each in found) > 0 and node.status().hit_pages
