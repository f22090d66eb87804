"""kvstore-server, status, flush and destroy, as an operator runs them."""

import grp
import json
import os
import stat
from pathlib import Path

import click
import numpy as np
import pytest

from kvstore import BadInput, Cache, Client, cli
from kvstore.directory import Directory
from kvstore.pool import files
from kvstore.server import cli as server

from .support import chain, run

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def fails(result, *causes):
    assert result.returncode and "Traceback" not in result.stderr, result.stderr
    assert all(cause in result.stderr for cause in causes), result.stderr


def attach(path, namespace="m"):
    cache = Cache([np.ones((4, 1024), np.uint8)], namespace, path)
    cache.store(chain("a", 3), range(3)).wait()
    return cache


def test_status_and_flush(node):
    node.start("1MiB")
    with (
        attach(node.path) as cache,
        attach(node.path, "[bold]x :smile:"),
        cache.match(chain("a", 2)),
    ):
        status = json.loads(run("kvstore", "status", "--pool", node.path, "--json").stdout)
        expected = {"capacity_bytes": 2**20, "used_bytes": 6144, "pages": 6, "leased_pages": 2}
        assert status.items() >= (expected | {"clients": 2}).items() and len(status["spaces"]) == 2
        assert "[bold]x :smile:" in run("kvstore", "status", "--pool", node.path).stdout
    assert "dropped 3" in run("kvstore", "flush", "--pool", node.path, "--namespace", "m").stdout
    assert "dropped 3" in run("kvstore", "flush", "--pool", node.path).stdout
    assert node.status().used_bytes == 0


def test_a_second_daemon_and_another_size_are_refused(node):
    attach(node.start("1MiB").path).close()
    fails(run("kvstore.server", "--pool", node.path, "--size", "1MiB"), "already running")
    node.kill()
    fails(run("kvstore.server", "--pool", node.path, "--size", "2MiB"), "1048576, not 2097152")
    fails(run("kvstore.server", "--pool", node.path, "--max-pages", 5), "--max-pages")
    fails(run("kvstore.server", "--pool", node.path, "--hugetlbfs", "/"), "--hugetlbfs unset")
    assert "3 pages" in node.spawn("-m", "kvstore.server", "--pool", node.path).stdout.readline()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--size", "900TiB"], "--shm-size"),
        (["--size", "lots"], "not a size"),
        (["--size", "8"], "give a unit"),
        (["--size", "1MiB", "--group", "no such group"], "no group named"),
        (["--size", "1MiB", "--hugetlbfs", "/"], "not a directory on hugetlbfs"),
        ([], "--size"),
    ],
)
def test_a_pool_that_cannot_be_made_leaves_nothing(node, options, cause):
    fails(run("kvstore.server", "--pool", node.path, *options), cause)
    assert not node.path.exists()


def test_a_pool_larger_than_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "available_memory", lambda: 2**20)
    with pytest.raises(BadInput, match="only 1 MiB of memory"):
        files.create(Directory(tmp_path), 2**21, None)


def test_destroy_waits_for_everyone_and_removes_only_the_pool(node):
    node.start("1MiB")
    (node.path / "kvstore.log").write_text("mine")
    with attach(node.path):
        fails(run("kvstore", "destroy", "--pool", node.path), "its daemon is running")
        node.daemon.terminate()
        assert f"kvstore destroy --pool {node.path}" in node.daemon.communicate()[1]
        fails(run("kvstore", "destroy", "--pool", node.path), "a client is still attached")
    fails(run("kvstore", "status", "--pool", node.path), "no daemon serves")
    assert run("kvstore", "destroy", "--pool", node.path).returncode == 0
    fails(run("kvstore", "destroy", "--pool", node.path), "nothing was removed")
    assert [path.name for path in node.path.iterdir()] == ["kvstore.log"]


def parsed(command, *args):
    return command.make_context("kvstore", [*args]).params


def test_variables_set_options_and_flags_win(monkeypatch):
    for name, value in {"POOL": "/p", "SIZE": "1KiB", "MAX_PAGES": "7", "VERSION": "1"}.items():
        monkeypatch.setenv(f"KVSTORE_{name}", value)
    assert parsed(server.main).items() >= {"pool": "/p", "size": 1024, "max_pages": 7}.items()
    assert parsed(server.main, "--pool", "/q")["pool"] == "/q"
    assert parsed(cli.doctor).items() >= {"pool": "/p", "size": 1024}.items()
    assert "KVSTORE_MAX_PAGES" in server.main.get_help(click.Context(server.main))
    monkeypatch.setenv("KVSTORE_SIZE", "lots")
    fails(run("kvstore.server"), "KVSTORE_SIZE", "not a size")


def test_a_variable_reaches_only_the_command_that_it_is_for(monkeypatch):
    for name in "NAMESPACE", "JSON", "SIZE", "CLIENT_CLOCK":
        monkeypatch.setenv(f"KVSTORE_{name}", "1")
    assert not parsed(server.main)["client_clock"]
    assert not parsed(cli.flush)["namespace"] and not parsed(cli.status)["as_json"]
    assert not parsed(cli.args.commands["vllm"])["size"]
    monkeypatch.setenv("KVSTORE_STATUS_JSON", "1")
    assert parsed(cli.status)["as_json"] and not parsed(cli.doctor)["as_json"]


@pytest.mark.parametrize(("value", "port"), [("tcp://10.0.0.1:9400", None), ("9400", 9400)])
def test_the_variables_of_a_kubernetes_service_are_ignored(monkeypatch, value, port):
    monkeypatch.setenv("KVSTORE_METRICS_PORT", value)
    assert parsed(server.main)["metrics_port"] == port


def modes(path):
    return {stat.S_IMODE(each.stat().st_mode) for each in (path, *path.iterdir())}


def test_the_directory_is_private(node):
    assert modes(node.start().path) == {0o700, 0o600}
    node.path.chmod(0o707)
    with pytest.raises(BadInput, match="anyone may write"):
        Client(node.path)
    node.kill()
    fails(run("kvstore.server", "--pool", node.path), "anyone may write")


@as_root
def test_a_strangers_directory_is_refused(node):
    os.chown(node.start().path, 54321, 54321)
    with pytest.raises(BadInput, match="belongs to user 54321"):
        Client(node.path)


@as_root
def test_a_group_member_can_use_a_group_pool(node):
    group = grp.getgrgid(1)
    node.path.parent.chmod(0o755)
    assert modes(node.start("1MiB", "--group", group.gr_name).path) == {0o770, 0o660}
    node.script(f"""
        import os, concurrent.futures.thread
        os.setgroups([{group.gr_gid}]); os.setgid(54321); os.setuid(54321)
        with kvstore.Cache([np.ones((1, 64))], "m", POOL) as cache:
            assert cache.store([b"a"], [0]).wait() == len(cache.match([b"a"])) == 1
        print("up")
    """)


def test_a_path_too_long_for_a_socket_works(node):
    node.path = node.path / ("long name " * 15)
    attach(node.start().path).close()
    assert node.status().pages == 3


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("kvstore.pool", b'{"format": 99}', "has format 99"),
        ("kvstore.arena", b"short", "it has 5 bytes"),
        ("kvstore.spaces", b"[{", "kvstore.spaces is damaged"),
    ],
)
def test_a_pool_that_cannot_be_read_is_named_and_left_alone(node, name, data, cause):
    node.start("1MiB").kill()
    (node.path / name).write_bytes(data)
    fails(run("kvstore.server", "--pool", node.path, "--size", "1MiB"), cause)
    assert (node.path / name).read_bytes() == data


def test_the_daemon_and_the_commands_never_import_torch(node):
    attach(node.start().path).close()
    assert "torch" not in Path(f"/proc/{node.daemon.pid}/maps").read_text()
    node.script("import kvstore.cli, sys; assert 'torch' not in sys.modules; print('up')")


def test_the_checkout_does_not_hide_another_kernels_package(node, tmp_path, monkeypatch):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("THEIRS = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    node.script("import kernels; assert kernels.THEIRS; print('up')")
