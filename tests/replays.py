"""Running the replayer in tests."""

import json

from click.testing import CliRunner

from kvstore.replay import cli

from .support import call, weka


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
