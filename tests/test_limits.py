"""Past each limit in docs/server.md comes a refusal that names it, and others are still served."""

from contextlib import contextmanager

import msgspec
import numpy as np
import pytest

from kvstore import BadInput, Client, Space, Unavailable
from kvstore import protocol as p
from kvstore.directory import SPACES, Directory
from kvstore.keys import MAX_KEYS, Keys
from kvstore.pool import files
from kvstore.pool.spaces import MAX_SPACES

from .support import eventually, raw_line

SPACE, KEY = Space("m", "all", 64), Keys.pack([b"a"])


def store(client, space, keys=KEY):
    room = client.reserve(write := p.Write(space, keys, 0, len(keys)))
    return room and client.commit(write, room.lease)


@pytest.fixture
def other(pool):
    """A client that must keep its hit and its service through the test."""
    with Client(pool, timeout=20) as client:
        store(client, SPACE)
        with client.match([SPACE], KEY):
            yield client
            assert client.status().leased_pages == len(client.match([SPACE], KEY)) == 1


@contextmanager
def sender(pool):
    """Sends what `Client` would not. Returns the reply's error."""
    with Client(pool, timeout=20) as client, raw_line(pool) as line:
        ours, numbers = client.connection, iter(range(10**6, 10**7))

        def send(body, **change):
            head = {"version": p.VERSION, "pool": ours.header.id, "client": ours.id, "held": []}
            whole = line.send(p.encode(head | {"number": next(numbers), "body": body} | change))
            assert whole or line.flush()  # which raises if the daemon has closed
            return p.decode_reply(line.receive()).error

        yield send


@pytest.fixture
def send(pool):
    with sender(pool) as send:
        yield send


def shards(count):
    return [Space("m", str(shard), 64) for shard in range(count)]


@pytest.mark.parametrize(
    ("spaces", "keys", "more", "cause"),
    [
        (1, MAX_KEYS, (0, 1), "1,048,576"),
        (p.MAX_GROUPS, 1, (1, 0), "256"),
        (128, p.MAX_LOOKUP_PAGES // 128, (0, 1), "8,388,608"),
    ],
)
def test_keys_spaces_and_pages_in_a_lookup(other, send, spaces, keys, more, cause):
    def lookup(spaces, keys):
        packed = {"data": bytes(32 * keys), "lengths": b"\1" * keys}
        return send({"type": "match", "spaces": shards(spaces), "keys": packed, "lease": True})

    assert lookup(spaces, keys) is None
    spaces, keys = spaces + more[0], keys + more[1]
    assert cause in lookup(spaces, keys)
    with pytest.raises(BadInput, match=cause):
        other.match(shards(spaces), np.zeros((keys, 32), np.uint8))


def test_leases_and_notes_in_a_message(other, send):
    for field, item, most in ("held", 1, p.MAX_LEASES), ("notes", p.Loaded("m", 0), p.MAX_NOTES):
        assert send(p.Ping(), **{field: [item] * most}) is None
        assert f"<= {most}" in send(p.Ping(), **{field: [item] * (most + 1)})


def test_a_message_that_is_too_large_closes_its_connection_unread(other, send):
    assert send(p.Ping(), padding=bytes(p.MAX_MESSAGE - 1024)) is None
    with pytest.raises(ConnectionError):
        send(p.Flush(), padding=bytes(p.MAX_MESSAGE))


def test_spaces_with_pages(node):
    directory, spaces = Directory.make(node.path), shards(MAX_SPACES)
    files.create(directory, 2**20, None)
    directory.write(SPACES, spaces)  # as if each had had pages before: that saves seconds
    with Client(node.start("1MiB").path, timeout=20) as client:
        assert all(store(client, space) for space in spaces)
        with pytest.raises(Unavailable, match="4096 spaces; flush"):
            client.connection.call(p.Reserve(SPACE, KEY, 0, 1), msgspec.Raw)
        assert not store(client, SPACE) and len(client.match(spaces[-2:], KEY)) == 1
        client.flush()
        assert store(client, SPACE) == 1


def test_clients(node):
    with Client(node.start().path, timeout=20) as first:
        store(first, SPACE)
        crowd = node.script(
            f"""import resource
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
kvstore.connection.HEARTBEAT_S = 600
clients = [Client(POOL, 60) for _ in range({p.MAX_CLIENTS - 1})]; print('up'); input()"""
        )
        with pytest.raises(Unavailable, match="1,024 clients"):
            Client(node.path, timeout=20)
        assert len(first.match([SPACE], KEY)) == 1
        crowd.kill()
        eventually(lambda: not first.status().clients)
        Client(node.path, timeout=20).close()


def test_a_process_that_is_out_of_descriptors_misses_and_recovers(node):
    engine = node.start().script(
        """import resource
from tests.test_limits import *
client = Client(POOL, 20); store(client, SPACE)
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1])); print('up'); input()
print(len(client.match([SPACE], KEY)))
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
print(len(client.match([SPACE], KEY)))"""
    )
    node.kill()
    node.start()
    assert engine.communicate("\n")[0].split() == ["0", "1"]
    node.children.remove(engine)
