"""kvstore doctor, on this machine and on made-up ones."""

import json
import os
import pwd
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from kvstore import Cache, mapping
from kvstore.directory import ARENA, RECORDS
from kvstore.doctor import cli, link
from kvstore.doctor.machine import Machine, Placement
from kvstore.transfer.cpu import CpuMover

from .support import chain


def doctor(path, *args):
    """The checks that do not pass, with the exit status held to them."""
    result = CliRunner().invoke(cli.doctor, ["--no-gpu", "--json", "--pool", str(path), *args])
    report = json.loads(result.stdout)
    checks = report["checks"]
    failed = {name: each["found"] for name, each in checks.items() if each["status"] == "fail"}
    assert result.exit_code == bool(failed) != report["ok"]
    assert all(bool(c["fix"]) == (c["status"] in ("warn", "fail")) for c in checks.values())
    return failed


@pytest.fixture
def machine(node, tmp_path):
    def made_up(files, size=None):
        for name, text in ({"proc/self/cgroup": "0::/a/b\n"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return Machine(node.path, size, None, tmp_path)

    return made_up


def test_with_no_pool_it_checks_the_size_and_leaves_nothing(node):
    assert doctor(node.path) == doctor(node.path, "--size", "1MiB") == {}
    assert doctor(node.path, "--size", "900TiB").keys() == {"file_system", "memory"}
    assert "not a directory on hugetlbfs" in doctor(node.path, "--hugetlbfs", "/")["huge_pages"]
    assert [*node.path.parent.iterdir()] == []


def test_it_needs_no_torch_and_prints_fixes(node):
    child = node.script("""
        sys.modules["torch"] = None
        import kvstore.cli
        print("up")
        kvstore.cli.main(["doctor", "--pool", POOL, "--size", "900TiB"])
    """)
    text = child.stdout.read()
    assert child.wait() == 1 and "fix: lower --size" in text and "no torch" in text


def test_a_torch_that_cannot_load_is_one_failure(node):
    found = cli.examine(Machine(node.path, None, None), lambda: __import__("libcudart"))
    assert [name for name, each in found.items() if each.status == "fail"] == ["gpu"]


def test_a_pool_in_every_state(node):
    assert doctor(node.start("4MiB").path, "--size", "4MiB") == {}
    assert "a pool of 4 MiB" in doctor(node.path, "--size", "8MiB")["daemon"]
    node.kill()
    assert "no daemon serves" in doctor(node.path)["daemon"]
    os.truncate(node.path / ARENA, 5)
    assert "it has 5 bytes" in doctor(node.path)["huge_pages"]
    (node.path / "kvstore.pool").write_text("{")
    assert "damaged" in doctor(node.path)["daemon"]
    node.path.chmod(0o707)
    assert "anyone may write" in doctor(node.path)["permissions"]


def test_a_full_pool_is_left_as_it_was(node, device, monkeypatch):
    monkeypatch.setattr(link, "PAGES", 4 if device == "cpu" else link.PAGES)
    with Cache([np.ones((16, 2**16), np.uint8)], "m", node.start("1MiB").path) as cache:
        assert cache.store(chain("a", 16), range(16)).wait() == 16
    before = [(node.path / name).read_bytes() for name in (ARENA, RECORDS)]
    found = cli.examine(Machine(node.path, None, None), lambda: [device])
    assert "attached to 1 MiB" in found["registration"].found
    assert "GB/s, and a pinned copy" in found[f"link {device}"].found
    assert [(node.path / name).read_bytes() for name in (ARENA, RECORDS)] == before


def test_a_load_of_wrong_bytes_fails(monkeypatch):
    monkeypatch.setattr(link, "PAGES", 2)
    monkeypatch.setattr(CpuMover, "store", lambda *_: lambda: None)
    assert link.link("cpu").status == "fail"


def test_no_link_is_measured_where_memory_is_short(monkeypatch):
    monkeypatch.setattr(link, "available_memory", lambda: 2**30)
    assert link.link("cpu").status == "skip"


def test_slow_links_are_told_from_slow_loads():
    assert link.rates(50e9, 55e9).status == "ok"
    assert "PCIe" in link.rates(11e9, 12e9).fix and "idle GPU" in link.rates(20e9, 55e9).fix


def test_small_pages_are_a_warning(machine, monkeypatch):
    monkeypatch.setattr(mapping, "MADV_COLLAPSE", 999)
    if "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled").read_text():
        pytest.skip("this kernel may give huge pages unasked")
    assert machine({}).huge_pages().status == "warn"


@pytest.mark.parametrize(("mib", "status"), [(100, "ok"), (400, "warn"), (600, "fail")])
def test_the_limit_of_a_cgroup_is_named(machine, mib, status):
    files = {"memory.max": str(2**30), "memory.stat": f"anon 0\nshmem {2**29}"}
    found = machine({f"sys/fs/cgroup/a/{k}": v for k, v in files.items()}, mib << 20).memory()
    assert found.status == status and "a/memory.max leaves 512 MiB" in found.found


def test_swap_counts_unless_the_daemons_cgroup_bars_it(node, machine):
    assert machine({"proc/swaps": "Filename\n"}).swap().status == "ok"
    files = {"proc/swaps": "Filename\n/swap\n", "sys/fs/cgroup/unit/memory.swap.max": "0\n"}
    assert machine(files).swap().status == "warn"
    assert machine({f"proc/{node.start().daemon.pid}/cgroup": "0::/unit\n"}).swap().status == "ok"


def test_an_arena_on_one_of_two_nodes_is_a_warning(node, machine):
    cpu, nodes = min(os.sched_getaffinity(0)), "sys/devices/system/node"
    assert machine({f"{nodes}/node0/cpu{cpu}": ""}).numa().status == "ok"
    assert "lie 100% on node0, 0% on node1" in machine({f"{nodes}/node1/cpu9999": ""}).numa().found
    node.start()
    for share, status in (0.5, "ok"), (0.9, "warn"):
        (two := machine({}))._sample = 0, Placement(0, {"node0": share, "node1": 1 - share})
        assert two.numa().status == status


def test_remove_ipc_follows_loginds_settings(machine, monkeypatch):
    def status(files):
        return machine(files).remove_ipc().status

    monkeypatch.setattr(os, "geteuid", lambda: 999)
    assert status({}) == "ok"
    monkeypatch.setattr(os, "geteuid", lambda: 65534)
    assert status({}) == "skip"
    assert status({"run/systemd/system/x": ""}) == "warn"
    assert status({"etc/systemd/logind.conf": "[Login]\n#RemoveIPC=yes\nRemoveIPC=no\n"}) == "ok"
    assert status({"usr/lib/systemd/logind.conf.d/a.conf": "[Login]\nRemoveIPC=1\n"}) == "warn"
    assert status({f"var/lib/systemd/linger/{pwd.getpwuid(65534).pw_name}": ""}) == "ok"
