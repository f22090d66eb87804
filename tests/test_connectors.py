"""What both connectors share, without an engine."""

import json
import os
import shlex
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import save_file

from kvstore import BadInput, Error, Unavailable
from kvstore.connectors import checkpoint, identity
from kvstore.connectors.checkpoint import Checkpoint
from kvstore.connectors.identity import Identity, relevant
from kvstore.connectors.settings import Settings

from .support import eventually, run

SHAPES = {"large": (512, 1024), "norm": (8,), "other": (300, 300)}


def save(folder, changed=None, name="model.safetensors"):
    torch.manual_seed(0)
    tensors = {key: torch.randn(shape) for key, shape in SHAPES.items()}
    if changed:
        tensors[changed[0]][changed[1]] += 1
    (save_file if name.endswith("safetensors") else torch.save)(tensors, folder / name)
    return Checkpoint(str(folder)).fingerprint(time.time())


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_change_in_any_tensor_changes_the_fingerprint(tmp_path, monkeypatch, name):
    monkeypatch.setattr(checkpoint, "SAMPLES", 8)  # as sparse as in a large checkpoint
    changes = [None, ("norm", 3), ("other", 0), ("large", -1), ("large", slice(200, 300))]
    prints = [save(tmp_path, change, name) for change in changes]
    assert all(prints) and len(set(prints)) == len(prints)
    (tmp_path / "tokenizer.json").write_text("{}")
    assert save(tmp_path, None, name) == prints[0]
    (tmp_path / "config.json").write_text('{"rope_theta": 5}')
    assert save(tmp_path, None, name) not in prints


@pytest.mark.parametrize("header", [b"", b"\xff" * 9, b"\x02" + bytes(7) + b"[]"])
def test_a_damaged_file_beside_the_weights_is_only_sampled(tmp_path, header):
    clean = save(tmp_path)
    (tmp_path / "partial.safetensors").write_bytes(header)
    assert save(tmp_path) not in (None, clean)


def test_files_that_the_engine_may_not_have_read_give_no_fingerprint(tmp_path):
    (model := tmp_path / "v1").mkdir()
    assert Checkpoint(str(model)).fingerprint(time.time()) is None
    assert Checkpoint("s3://bucket/model").fingerprint(time.time()) is None
    assert save(model) and Checkpoint(str(model)).fingerprint(time.time() - 60) is None
    loaded = time.time()
    time.sleep(0.05)
    (tmp_path / "current").symlink_to(model)
    assert Checkpoint(str(model)).fingerprint(loaded)
    assert Checkpoint(str(tmp_path / "current")).fingerprint(loaded) is None
    assert Checkpoint(str(model.rename(tmp_path / "live"))).fingerprint(loaded) is None


def test_namespaces_are_shared_only_where_the_weights_are_known(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(identity, "started", time.time)
    save(tmp_path)
    files = Checkpoint(str(tmp_path))

    def names(*runs):
        return len({each.namespace for each in runs})

    a, rank, b = (Identity("m", run, "bf16", [files], None) for run in "aab")
    assert names(a, rank, b) == 1 and names(a, Identity("m", "a", "fp8", [files], None)) == 2
    assert names(*(Identity("m", run, "", None, "named") for run in "ab")) == 1
    assert "cannot tell" not in caplog.text
    assert names(*(Identity("m", run, "", None, None) for run in "ab")) == 2
    assert "cannot tell which weights" in caplog.text
    seen = [a.namespace]
    for known in True, False:
        for step in "changing", "changed_to", "flushed":
            for each in a, rank, b:
                if step != "changed_to":
                    getattr(each, step)()
                elif known:
                    each.changed_to("v2", files, time.time())
            shared = known and step == "flushed"
            assert names(a, rank) == 1 and names(a, b) == 2 - shared
        assert a.namespace not in seen
        seen.append(a.namespace)


def test_options_that_change_the_kv_count_and_others_do_not(monkeypatch):
    kept = [
        "kv_cache_dtype",
        "quantization",
        "json_model_override_args",
        "hf_overrides",
        "revision",
    ]
    others = ["tp_size", "port", "num_gpu_blocks_override", "served_model_name", "random_seed"]
    monkeypatch.setenv("SGLANG_DISABLE_DSA_INDEXER_FUSION", "1")
    found = dict(relevant(dict.fromkeys(kept + others, False)))
    assert found.keys() == {*kept, "SGLANG_DISABLE_DSA_INDEXER_FUSION"}


def test_wrong_settings_are_named():
    for given, cause in [
        ({"poll": "/x"}, "`poll`"),
        ({"timeout": 0}, "timeout"),
        ({"pool": 3}, "pool"),
    ]:
        with pytest.raises(BadInput, match=cause):
            Settings.parse(given)


def test_racing_ranks_start_one_daemon_that_outlives_them(node):
    with pytest.raises(Unavailable, match="kvstore-server --size"):
        Settings(str(node.path)).connect()
    with pytest.raises(Error, match="'lots' is not a size"):
        Settings(str(node.path), "lots").connect()
    code = """
        import logging, sys
        from kvstore.connectors.settings import Settings
        logging.basicConfig(level="INFO", stream=sys.stderr)
        Settings(POOL, "64MiB").connect()
        print("up")
    """
    with ThreadPoolExecutor(3) as threads:
        logs = [rank.communicate()[1] for rank in threads.map(node.script, [code] * 3)]
    (pid,) = (int(log.rpartition("pid ")[2]) for log in logs if "ready" in log)
    try:
        assert node.status().capacity_bytes == 64 * 2**20 and os.getsid(pid) == pid
    finally:
        os.kill(pid, signal.SIGTERM)
    eventually(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


@pytest.mark.parametrize("engine", [["sglang"], ["sglang", "--mode", "hicache"], ["vllm"]])
def test_printed_flags_survive_a_shell(engine):
    pool = "/dev/shm/it's a $pool"
    printed = run("kvstore", "args", *engine, "--pool", pool, "--size", "1GiB").stdout
    config = json.loads(shlex.split(printed)[-1])
    settings = config.get("linker_extra_config") or config.get("kv_connector_extra_config", config)
    assert (settings["pool"], settings["size"]) == (pool, 2**30)
