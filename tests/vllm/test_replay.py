"""`kvstore replay --url` against the real server."""

import pytest

from ..engines import tiny
from ..replays import (
    check_a_live_replay_agrees_with_the_daemon,
    check_the_daemon_is_replaced_under_a_live_replay,
)
from .server import VLLM, config


@pytest.mark.timeout(600)
def test_a_live_replay_agrees_with_the_daemon(node, tmp_path):
    model, connector = tiny("llama", tmp_path / "model"), config(node.start("64MiB").path)
    with VLLM(model, connector, tmp_path, "--num-gpu-blocks-override", 66) as server:
        check_a_live_replay_agrees_with_the_daemon(server, node, tmp_path)
        check_the_daemon_is_replaced_under_a_live_replay(server, node, tmp_path)
