"""`kvstore replay --url` against the real server."""

import pytest

from ..engines import tiny
from ..replays import (
    check_a_live_replay_agrees_with_the_daemon,
    check_the_daemon_is_replaced_under_a_live_replay,
    with_tokenizer,
)
from . import server as servers


@pytest.mark.timeout(600)
def test_a_live_replay_agrees_with_the_daemon(node, tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "OPTIONS", servers.OPTIONS.replace("--skip-tokenizer-init", ""))
    model = with_tokenizer(tiny("llama", tmp_path / "model"))
    with servers.SGLang(model, node.start("64MiB"), tmp_path, "--max-total-tokens", 2048) as server:
        check_a_live_replay_agrees_with_the_daemon(server, node, tmp_path)
        check_the_daemon_is_replaced_under_a_live_replay(server, node, tmp_path)
