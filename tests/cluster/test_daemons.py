"""Real daemons that share pages through a real master."""

import time

from ..support import chain
from ..tiers import Engine, destroy, start
from .mooncake import ADDRESS

A, B = chain("a", 100), chain("b", 100)


def joined(node, memory, *options):
    return start(node, "--cluster", ADDRESS, "--cluster-memory", memory, *options).path


def test_a_hit_on_another_node_then_from_disk(mooncake, node, second, tmp_path):
    disk = "--disk", tmp_path / "disk", "--disk-size", "16MiB"
    with Engine(joined(second, "32MiB")) as one, Engine(joined(node, "0", *disk)) as two:
        assert two.load(A) == (0, {})
        two.store(A[:20])
        two.written(20, tier=1)
        one.store(A)
        one.written(80)
        assert two.load(A) == (100, {"remote": (20, 100)})
        assert two.client.status().namespaces[0].counts["remote_pages"] == 80
        two.written(100)
        one.store(longer := chain("a", 120))
        one.written(100)
    destroy(node)
    with Engine(joined(node, "0", *disk)) as two:
        assert two.load(longer) == (120, {"disk": (0, 100), "remote": (100, 120)})


def test_a_flush_outlasts_its_pool_and_the_others_copies(mooncake, node, second):
    with Engine(joined(second, "32MiB")) as one, Engine(second.path, "other") as other:
        with Engine(joined(node, "0")) as two:
            one.store(A)
            one.written(100)
            assert two.load(A)[0] == 100
            two.client.flush("model")
            assert one.load(A) == (100, {})  # its own DRAM keeps them, and keeps them to itself
            other.store(B)
            one.written(200)
            assert two.load(A) == (0, {})
        destroy(node)
        with Engine(joined(node, "0")) as two, Engine(node.path, "other") as other:
            assert (two.load(A)[0], other.load(B)[0]) == (0, 100)


def test_daemons_serve_without_a_master_and_share_once_it_is_back(mooncake, node, second):
    with Engine(joined(second, "32MiB")) as one:
        mooncake.kill(mooncake.master)
        node.start("1MiB", "--cluster", ADDRESS, "--cluster-memory", "0")
        assert any("cannot join the Mooncake master" in line for line in node.daemon.stderr)
        with Engine(node.path) as two:
            for engine in one, two:
                engine.store(A)
                assert engine.load(chain("a", 101)) == (100, {})
            mooncake.start()
            for name in range(300):
                one.store(keys := chain(name, 4))
                time.sleep(0.1)
                if two.load(keys)[0]:
                    break
            assert two.load(keys)[0]
