"""A real daemon's metrics, health check and quotas."""

import re
import socket
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from kvstore import Cache, Client, Space, cli
from kvstore.keys import Keys
from kvstore.protocol import Reserve, Write
from kvstore.server import cli as server
from kvstore.space import PACKED

from .support import chain, eventually, run

PAGE = 2**16  # the pool has 16


def serve(node, *options, python=("-m", "kvstore.server")):
    options = "--pool", node.path, "--size", 16 * PAGE, "--metrics-port", 0, *options
    node.daemon = node.spawn(*python, *options)
    return "http://127.0.0.1:" + re.search(r"port (\d+)", node.daemon.stdout.readline())[1]


def get(url):
    try:
        with build_opener(ProxyHandler({})).open(url) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        return error.code, ""


def scrape(address):
    return text_string_to_metric_families(get(f"{address}/metrics")[1])


def values(address, **labels):
    samples = (s for family in scrape(address) for s in family.samples if s.labels == labels)
    return {s.name.removeprefix("kvstore_"): s.value for s in samples}


def attach(node, namespace):
    return Cache([np.ones((16, PAGE), np.uint8)], namespace, node.path, page_size=64, timeout=20)


def fill(cache, name, count):
    return cache.store(chain(name, count), range(count)).wait()


def status(node):
    return CliRunner().invoke(cli.main, ["status", "--pool", str(node.path)]).stdout


def test_the_counters_follow_the_traffic_of_each_namespace(node):
    address, odd = serve(node), 'a"} 1 \\n {{b}}, é="'
    with attach(node, odd) as cache, attach(node, "other") as other:
        assert [fill(cache, "a", 3), fill(cache, "a", 5), fill(other, "a", 1)] == [3, 5, 1]
        cache.lookup(chain("a", 7), "request")
        with cache.match(chain("a", 7), "request") as hit:
            cache.load(hit, range(5)).wait()
            whole = {"up": 1, "pages": 6, "used_bytes": 6 * PAGE, "capacity_bytes": 16 * PAGE}
            whole |= {"leases": 1, "leased_pages": 5, "clients": 2}
            eventually(lambda: values(address).items() >= whole.items())
        counts = {"lookups": 1, "hit_pages": 5, "miss_pages": 2, "hit_tokens": 320}
        counts |= {"miss_tokens": 128, "stored_bytes": 5 * PAGE, "deduplicated_bytes": 3 * PAGE}
        counts = {f"{name}_total": n for name, n in (counts | {"loaded_bytes": 5 * PAGE}).items()}
        eventually(lambda: values(address, namespace=odd).items() >= counts.items())
        assert values(address, namespace="other")["hit_pages_total"] == 0
        assert values(address, request="match")["request_seconds_count"] == 2
        assert fill(other, "b", 16) == 16
    evicted = values(address, namespace=odd)
    assert evicted["eviction_age_seconds_count"] == 5 and evicted["namespace_pages"] == 0


def test_health_fails_while_a_request_holds_the_daemon(node):
    stalling = (
        "from kvstore.server import cli, daemon; daemon.STUCK_S = 0.3; "
        "daemon.Pool.flush = lambda *_: len(input()); cli.main()"
    )
    address = serve(node, python=("-c", stalling))
    assert get(f"{address}/other")[0] == 404
    listening = psutil.Process(node.daemon.pid).net_connections()
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    node.spawn("-c", f"import kvstore; kvstore.Client({str(node.path)!r}, 60).flush()")
    eventually(lambda: get(f"{address}/health")[0] == 503)
    assert values(address)["up"] == 0
    print(file=node.daemon.stdin, flush=True)
    eventually(lambda: get(f"{address}/health")[0] == 200)


def test_a_port_in_use_is_named_and_no_pool_is_made(node):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = "--size", "1MiB", "--metrics-port", (port := taken.getsockname()[1])
        result = run("kvstore.server", "--pool", node.path, *options)
    assert f"cannot serve metrics on 127.0.0.1:{port}" in result.stderr and not node.path.exists()


def test_namespaces_under_a_quota_push_out_only_each_other(node):
    address = serve(node, "--quota", f"big*={6 * PAGE}")
    with attach(node, "small") as small, attach(node, "big1") as one, attach(node, "big2") as two:
        assert fill(small, "a", 8) == 8 and fill(one, "a", 16) == 6
        assert all(fill(cache, turn, 3) == 3 for turn in range(5) for cache in (one, two))
        assert small.lookup(chain("a", 8)) == 8 and node.status().pages == 14
        assert values(address, namespace="big2")["namespace_quota_bytes"] == 6 * PAGE
        assert "namespace_quota_bytes" not in values(address, namespace="small")
        assert re.search(r"big2 +\d+ KiB +384 KiB", status(node))
        node.kill()
        serve(node, "--quota", f"small={2 * PAGE}")
        eventually(lambda: fill(small, "b", 2) == 2)
        assert small.lookup(chain("a", 8)) == 0


@pytest.mark.parametrize("quotas", ["big", "=1GiB", "a=lots", "a=0", "a=99EiB", "a=1GiB a=2GiB"])
def test_a_wrong_quota_is_refused(node, quotas):
    options = {"args": ["--pool", str(node.path)], "env": {"KVSTORE_QUOTA": quotas}}
    result = CliRunner().invoke(server.main, **options)
    assert result.exit_code == 2 and "quota" in result.stderr


def test_status_shows_packing_and_tiers(node, tmp_path):
    serve(node, "--disk", tmp_path, "--disk-size", "64MiB")
    fields = Space("m", "layout", 4096, packed_bytes=3072), Keys.pack(chain("a", 2)), 0, 2
    with Client(node.path, 20) as client:
        _, lease = client.connection.call(Reserve(*fields, encoding=PACKED), object)
        assert client.commit(Write(*fields), lease) == 2
    assert "1.33x" in status(node) and re.search("disk tier: (up|down)", status(node))
