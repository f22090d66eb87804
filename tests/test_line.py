"""Messages arrive whole however they are cut, and no client's line holds up another's."""

import resource
import signal
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore import Client
from kvstore import protocol as p
from kvstore.keys import Keys
from kvstore.line import LENGTH, Line

from .support import eventually, raw_line
from .test_limits import SPACE, store

MANY = Keys.pack(np.arange(2**17).view(np.uint8).reshape(-1, 8))  # a reply that fills a socket
SLOW_DAEMON = """import time
from kvstore.pool.pool import Pool
from kvstore.server.cli import main
Pool.flush = lambda *_: time.sleep(0.03) or 0
main()"""


def pair():
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(False)
    return ends


@given(st.lists(st.binary(max_size=20), max_size=5), st.integers(1, 9))
def test_messages_that_are_cut_anywhere_arrive_whole(messages, step):
    stream = b"".join(LENGTH.pack(len(message)) + message for message in messages)
    ours, theirs = pair()
    with ours, theirs:
        line, arrived = Line(theirs), []
        for at in range(0, len(stream), step):
            ours.send(stream[at : at + step])
            arrived += iter(line.receive, None)
    assert arrived == messages


def test_what_did_not_fit_is_sent_later_and_in_order():
    messages = [np.random.default_rng(size).bytes(size) for size in (10**6, 0, 3, 10**6)]
    ours, theirs = pair()
    with ours, theirs:
        sender, receiver, arrived = Line(ours), Line(theirs), []
        assert not any(map(sender.send, messages))
        while len(arrived) < len(messages):
            sender.flush()
            arrived += iter(receiver.receive, None)
    assert arrived == messages


def test_clients_that_stop_in_mid_message_or_stop_reading_hold_up_no_one(node):
    with (
        Client(node.start().path, timeout=20) as other,
        Client(node.path, timeout=20) as deaf,
        raw_line(node.path) as cut,
        raw_line(node.path) as unread,
    ):
        cut.socket.send(LENGTH.pack(1000) + bytes(10))
        head = p.VERSION, deaf.connection.header.id, deaf.connection.id
        unread.send(p.encode(p.Request(*head, 10**6, [], p.Probe(SPACE, MANY, False))))
        unread.send(p.encode(p.Request(*head, 10**6 + 1, [], p.Flush())))
        assert store(other, SPACE) == 1 and other.status().pages == 1
        assert len(unread.receive()) > 8 * len(MANY)
        assert p.decode_reply(unread.receive()).number == 10**6 + 1
        assert other.status().pages == 0


def test_a_large_reply_that_comes_late_leaks_neither_its_lease_nor_its_line(node):
    daemon = node.start("16MiB", "--max-pages", len(MANY)).daemon
    with Client(node.path, timeout=20) as client:
        assert store(client, SPACE, MANY) == len(MANY)
        descriptors, keys = psutil.Process(daemon.pid).num_fds, MANY[:4000]
        before, client.connection._timeout = descriptors(), 0.2
        daemon.send_signal(signal.SIGSTOP)
        assert not client.match([SPACE] * 64, keys)
        daemon.send_signal(signal.SIGCONT)
        eventually(lambda: (now := node.status()).lookups == 1 and not now.leases)
        eventually(lambda: len(client.lookup([SPACE], keys)) == len(keys))
        eventually(lambda: descriptors() == before)


def test_a_call_that_is_interrupted_in_mid_message_spoils_no_later_one(node):
    def interrupted(message, flags):
        del line.send
        line.socket.send(LENGTH.pack(len(message)) + message[:2])
        raise KeyboardInterrupt

    with Client(node.start().path, timeout=20) as client:
        line = client.connection._line
        line.send = interrupted
        with pytest.raises(KeyboardInterrupt):
            client.status()
        assert store(client, SPACE) == 1


def test_a_long_message_takes_few_turns_among_busy_clients(node):
    node.spawn("-c", SLOW_DAEMON, "--pool", node.path, "--size", "1MiB").stdout.readline()
    node.script("c = Client(POOL, 60); print('up')\nwhile True: c.flush('other')")
    with Client(node.path, timeout=60) as client:
        before = client.reserve(write := p.Write(SPACE, MANY[:1], 0, 1)).flushed
        assert len(client.probe(SPACE, MANY)[0]) == len(MANY)  # 20 sockets' worth, and 5 back
        assert client.reserve(write).flushed - before < 12


def test_signals_do_not_prolong_the_wait_for_a_stalled_daemon(node):
    client = node.start().script(
        f"""import os; from tests.test_line import *
client = Client(POOL, 20); client.connection._timeout = 0.2; print('up'); input()
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
for keys in MANY[:1], MANY:
    client.connection._silent = False
    print(len(client.lookup([SPACE], keys)))
os.kill({node.daemon.pid}, signal.SIGCONT); signal.setitimer(signal.ITIMER_REAL, 0)"""
    )
    node.daemon.send_signal(signal.SIGSTOP)
    assert client.communicate("\n", 30)[0] == "0\n0\n"


def test_a_daemon_with_no_descriptor_left_rests_and_then_accepts(node):
    daemon = psutil.Process(node.start().daemon.pid)
    with raw_line(node.path) as first:
        first.send(b"")
        first.receive()
        used = {int(fd.name) for fd in Path(f"/proc/{daemon.pid}/fd").iterdir()}
        daemon.rlimit(resource.RLIMIT_NOFILE, [min({*range(len(used) + 1)} - used)] * 2)
        with raw_line(node.path) as second:
            second.send(b"")
            busy = sum(daemon.cpu_times()[:2])
            assert not second.wait(0.5) and sum(daemon.cpu_times()[:2]) - busy < 0.1
            first.socket.close()
            assert "malformed" in p.decode_reply(second.receive()).error
