"""The example, with a real model that it downloads."""

import os


def test_a_new_process_generates_the_same_tokens_from_the_pool(node, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    node.start("32MiB")

    def example():
        process = node.spawn("examples/smollm2.py", "--pool", node.path, "--lines", 30)
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        loaded, _, generated = output.splitlines()
        return int(loaded.split()[1]), generated

    (cold, computed), (warm, from_pool) = example(), example()
    assert cold == 0 and warm > 256 and from_pool == computed
    with (node.path / "kvstore.arena").open("r+b") as arena:  # the control: pages of zeros
        arena.write(bytes(os.fstat(arena.fileno()).st_size))
    assert example() != (warm, computed)
