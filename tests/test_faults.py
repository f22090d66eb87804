"""The promises, with real processes that die, stall and lose messages."""

import copy
import gc
import os
import random
import shutil
import signal
import threading
import time

import msgspec
import numpy as np
import pytest

from kvstore import BadInput, Cache, Client, Error, Unavailable
from kvstore import protocol as p
from kvstore.directory import RECORDS
from kvstore.pool.index import RECORD
from kvstore.server.service import REST_S
from kvstore.transfer.cpu import CpuMover

from .support import chain, content, eventually, raw_line, run

PAGE, POOL_PAGES = 4096, 16


class Engine:
    """A cache whose pages can be checked against their keys."""

    def __init__(self, pool, **options):
        self.buffer = np.zeros((2, POOL_PAGES, PAGE // 2), np.uint8)
        self.cache = Cache(list(self.buffer), "m", pool, **options)

    def begin(self, name, count, layers=None):
        self.buffer[:, :count] = content(chain(name, count), PAGE // 2)
        return self.cache.store(chain(name, count), range(count), layers)

    def store(self, name, count):
        return self.begin(name, count).wait()

    def verify(self, name, hit):
        self.buffer[:] = 0
        self.cache.load(hit, range(len(hit))).wait()
        assert (self.buffer[:, : len(hit)] == content(chain(name, len(hit)), PAGE // 2)).all()
        return len(hit)

    def load(self, name):
        with self.cache.match(chain(name, POOL_PAGES)) as hit:
            return self.verify(name, hit)


@pytest.fixture
def small(node):
    return node.start(PAGE * POOL_PAGES)


@pytest.fixture
def engine(small):
    engine = Engine(small.path, timeout=5)
    yield engine
    engine.cache.close()


def child(node, code):
    return node.script(f"from tests.test_faults import *; e = Engine(POOL, timeout=5)\n{code}")


def restart(node):
    node.start(PAGE * POOL_PAGES)


def test_the_check_of_loaded_bytes_can_fail(small, engine):
    engine.store("a", 2)
    (small.path / "kvstore.arena").open("r+b", buffering=0).write(bytes(8))
    with pytest.raises(AssertionError):
        engine.load("a")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_pages_leases_and_clients_outlast_the_daemon(small, engine, how, caplog):
    engine.store("kept", 4)
    engine.store("leased", 4)
    hit, unfinished = engine.cache.match(chain("leased", 4)), engine.begin("open", 4, range(1))
    eventually(lambda: small.status().leased_pages == 8)
    small.daemon.send_signal(how)
    small.daemon.wait()
    began = time.monotonic()
    assert [engine.cache.lookup(chain("kept", 4)) for _ in range(50)] == [0] * 50
    assert time.monotonic() - began < 2 and len(caplog.records) == 1
    restart(small)
    unfinished.add(range(1, 2))
    assert (unfinished.wait(), engine.load("open"), engine.load("kept")) == (4, 4, 4)
    assert engine.store("pressure", 16) == 12
    small.kill()
    assert engine.verify("leased", hit) == 4
    assert engine.store("nowhere", 2) == 0


def test_a_release_that_died_with_the_daemon_is_repeated(small, engine):
    engine.store("a", 4)
    hit = engine.cache.match(chain("a", 4))
    small.daemon.send_signal(signal.SIGSTOP)
    hit.release()
    time.sleep(0.1)
    small.kill()
    restart(small)
    eventually(lambda: (now := small.status()).leased_pages == 0 and now.clients == 1)


def test_a_stalled_daemon_costs_one_wait_and_leaks_nothing(small):
    engine = Engine(small.path, timeout=0.5)
    engine.store("a", 4)
    small.daemon.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    assert [engine.load("a") + engine.store("b", 2) for _ in range(20)] == [0] * 20
    assert 0.5 <= time.monotonic() - began < 5
    small.daemon.send_signal(signal.SIGCONT)
    eventually(lambda: (now := small.status()).lookups == 1 and now.leased_pages == 0)
    eventually(lambda: engine.load("a") == 4)


@pytest.mark.parametrize("lost", [p.Match, p.Reserve, p.Commit])
def test_a_lost_reply_leaks_nothing(small, monkeypatch, lost):
    engine = Engine(small.path, timeout=0.3)
    engine.store("a", 4)
    connection, doomed = engine.cache.client.connection, []
    request, decode = connection._request, p.decode_reply

    def number_and_note(body):
        if type(body) is lost:
            doomed.append(connection._number + 1)
        return request(body)

    def decode_or_lose(data):
        return p.Reply(0, None) if (reply := decode(data)).number in doomed else reply

    with monkeypatch.context() as patch:
        patch.setattr(connection, "_request", number_and_note)
        patch.setattr(p, "decode_reply", decode_or_lose)
        assert (engine.load("a") if lost is p.Match else engine.store("b", 4)) == 0
    assert len(doomed) == 1
    eventually(lambda: small.status().leased_pages == 0)
    assert small.status().used_bytes == (8 if lost is p.Commit else 4) * PAGE
    eventually(lambda: engine.store("b", 4) == engine.load("b") == 4)


def test_a_killed_writer_publishes_nothing_and_its_room_rests(small, engine):
    writer = child(small, "s = e.begin('half', 16, range(1)); print('up'); input()")
    eventually(lambda: small.status().leased_pages == 16)
    writer.kill()
    died = time.monotonic()
    writer.wait()
    eventually(lambda: engine.store("next", 16) == 16)
    assert time.monotonic() - died >= REST_S
    assert (engine.load("half"), engine.load("next")) == (0, 16)


def test_a_stopped_reader_keeps_its_pages_and_a_dead_one_does_not(small, engine):
    engine.store("a", 10)
    reader = child(
        small,
        "hit = e.cache.match(chain('a', 10)); print('up'); input()\n"
        "print(e.verify('a', hit)); input()",
    )
    reader.send_signal(signal.SIGSTOP)
    time.sleep(REST_S + 0.5)
    assert engine.store("b", 16) == 6
    reader.send_signal(signal.SIGCONT)
    print(file=reader.stdin, flush=True)
    assert reader.stdout.readline() == "10\n"
    reader.kill()
    eventually(lambda: engine.store("b", 16) == 16)


def test_a_forked_child_neither_keeps_nor_ends_its_parents_leases(small, engine):
    engine.store("a", 4)
    parent = child(
        small,
        """hit = e.cache.match(chain('a', 4))
if not os.fork():
    for use in lambda: e.load('a'), lambda: Engine(POOL).verify('a', hit):
        pytest.raises(kvstore.Error, use).match('fork')
    hit.release(); e.cache.close(); print('up')
input()""",
    )
    assert small.status().leased_pages == 4
    parent.kill()  # the child lives on, until the test's end closes its input
    eventually(lambda: small.status().leased_pages == 0)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_worker_can_load_a_hit_whose_owner_has_gone(small, engine, how):
    engine.store("a", 10)
    scheduler = child(
        small,
        "with e.cache, e.cache.match(chain('a', 10)) as hit:\n"
        "    print('up'); print(hit.ticket().hex()); input()",
    )
    ticket = bytes.fromhex(scheduler.stdout.readline())
    with engine.cache.client.redeem(ticket) as hit:
        scheduler.send_signal(how)
        scheduler.wait()
        assert small.status().leased_pages == 10 and engine.store("b", 16) == 6
        assert engine.verify("a", hit) == 10
    eventually(lambda: small.status().leased_pages == 0)
    with pytest.raises(BadInput, match="has ended"):
        engine.cache.client.redeem(ticket)


def test_closing_one_client_leaves_the_others_in_its_process_alive(small, engine):
    engine.store("a", 4)
    with engine.cache.match(chain("a", 4)) as hit:
        Client(small.path).close()
        with pytest.raises(BadInput, match="ticket"):
            copy.deepcopy(hit)
        gc.collect()
        assert small.status().leased_pages == 4


def test_a_hit_is_never_loaded_from_another_pool(small, engine):
    engine.store("a", 4)
    hit = engine.cache.match(chain("a", 4))
    small.kill()
    shutil.rmtree(small.path)
    restart(small)
    other = Engine(small.path)
    other.store("b", 4)
    for use in lambda: other.verify("a", hit), lambda: other.cache.client.redeem(hit.ticket()):
        with pytest.raises(BadInput, match="another pool"):
            use()
    assert (engine.verify("a", hit), engine.load("b")) == (4, 0)


def test_neither_a_daemon_nor_a_client_of_a_removed_pool_touches_the_next_pool(small):
    old = small.daemon
    with Client(small.path, timeout=20) as client:
        old.send_signal(signal.SIGSTOP)
        for path in small.path.iterdir():
            path.unlink()
        second = run("kvstore.server", "--pool", small.path, "--size", "1MiB")
        assert "already running" in second.stderr
        old.send_signal(signal.SIGCONT)
        assert old.wait(20) and "was removed" in old.stderr.read()
        restart(small)
        with pytest.raises(Unavailable, match="was replaced"):
            Engine(client)


@pytest.mark.parametrize("field", ["key", "offset", None])
def test_damaged_records_keep_their_leased_room_and_are_never_published(small, engine, field):
    engine.store("leased", 4)
    hit, unfinished = engine.cache.match(chain("leased", 4)), engine.begin("open", 4, range(1))
    eventually(lambda: small.status().leased_pages == 8)
    small.kill()
    if field:
        np.memmap(small.path / RECORDS, np.uint8, "r+")[RECORD.fields[field][1] + 1 :: 64] ^= 0x20
    else:
        os.truncate(small.path / RECORDS, 100)
    restart(small)
    other = Engine(small.path, timeout=5)
    assert other.store("pressure", 16) == 8
    unfinished.add(range(1, 2))
    assert (unfinished.wait(), engine.load("open"), other.load("pressure")) == (0, 0, 8)
    assert engine.verify("leased", hit) == 4


def test_kills_at_random_moments_give_no_wrong_page_and_lose_none(node):
    size = 4096 * PAGE
    node.start(size)
    traffic = """print('up')
for turn in range(10**6):
    name = os.getpid(), turn
    if e.store(name, 2) == 2:
        print(turn)
    e.load((os.getpid(), turn // 2))
    time.sleep(0.005)"""
    clock, writers = random.Random(0), []
    for _ in range(4):
        writers.append(child(node, traffic))
        for _ in range(2):
            time.sleep(clock.uniform(0.02, 0.1))
            node.kill()
            node.start(size)
        time.sleep(clock.uniform(0.02, 0.1))
        assert writers[-1].poll() is None, writers[-1].stderr.read()
        writers[-1].kill()
    engine = Engine(node.path, timeout=5)
    names = [(writer.pid, int(turn)) for writer in writers for turn in writer.stdout]
    assert len(names) > 20 and all(engine.load(name) == 2 for name in names)
    eventually(
        lambda: (now := node.status()).used_bytes == now.pages * PAGE and not now.leased_pages
    )


def test_bad_messages_are_refused_by_name_and_change_nothing(small, engine):
    engine.store("a", 4)
    with Client(small.path) as client, raw_line(small.path, 5000) as line:
        ours, numbers = client.connection, iter(range(10**6, 10**7))
        space = msgspec.to_builtins(engine.cache.space)
        write = {"type": "reserve", "space": space, "start": 0, "stop": 1}
        write["keys"] = {"data": bytes(32), "lengths": b"\x20"}

        def request(body, **change):
            head = {"version": 1, "pool": ours.header.id, "client": ours.id, "held": []}
            return p.encode(head | {"number": next(numbers), "body": body} | change)

        def ask(message):
            line.send(message)
            return p.decode_reply(line.receive())

        for message, cause in [
            (b"", "malformed"),
            (b"\xc1 not msgpack", "malformed"),
            (b"\x81\xa1x" + b"\x91" * 10**5, "malformed"),
            (request({"type": "launch"}), "Invalid value 'launch'"),
            (request({"type": "launch"}, version=2), "speaks protocol 2 and the daemon 1"),
            (request({"type": "flush"}, pool="another"), "not another"),
            (request({"type": "flush"}, client=12345), "holds no lock"),
            (request(write | {"stop": 2}), "cannot write keys 0 to 2 of 1"),
            (request(write | {"keys": {"data": bytes(31), "lengths": b"\x1f"}}), "1 to 32 bytes"),
            (request(write | {"space": space | {"page_bytes": -1}}), "page_bytes must be"),
            (request(write | {"space": space | {"page_bytes": 2**20}}), "larger than the pool"),
        ]:
            assert cause in ask(message).error
        overtaken = request({"type": "flush"})
        assert ask(request({"type": "ping", "new": 1}, newer=2)).error is None
        line.send(overtaken)
        assert p.decode(ask(request({"type": "status"})).body)["pages"] == 4
    assert engine.load("a") == 4


def test_attaching_with_no_daemon_names_the_command(small):
    small.kill()
    for path in small.path, small.path / "nothing":
        with pytest.raises(Unavailable, match="start one with: kvstore-server"):
            Engine(path)


def test_attaching_and_closing_leaks_no_descriptor(small):
    def cycle():
        with Engine(small.path).cache as cache:
            cache.store([b"a"], [0]).wait()

    cycle()
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for _ in range(20):
        cycle()
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= before + 3)  # noqa: PTH208


def test_interrupts_leave_no_lock_and_no_lease(small):
    client = child(
        small,
        """e.store('a', 4); print('up')
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(500):
    try:
        signal.setitimer(signal.ITIMER_REAL, (1 + turn) * 2e-6)
        for _ in range(50):
            with e.cache.match(chain('a', 4)): pass
        time.sleep(0.01)
    except KeyboardInterrupt: pass
gc.collect(); print(e.load('a')); input()""",
    )
    assert client.stdout.readline() == "4\n"
    eventually(lambda: small.status().leased_pages == 0)


def test_a_signal_handler_can_close_a_cache_in_mid_request(small):
    client = child(
        small,
        """signal.signal(signal.SIGTERM, lambda *_: (e.cache.close(), sys.exit(7))); print('up')
while True: e.cache.lookup(chain('a', 4))""",
    )
    time.sleep(0.1)
    client.terminate()
    assert client.wait(20) == 7


def test_a_thread_can_store_after_main_has_returned(small):
    client = child(
        small,
        """def serve():
    threading.main_thread().join(); print(e.store('a', 4), e.load('a'))
threading.Thread(target=serve).start(); print('up')""",
    )
    assert client.stdout.readline() == "4 4\n"


def test_layers_added_from_several_threads_all_arrive(engine):
    for turn in range(100):
        store = engine.begin(turn, 2, range(0))
        threads = [threading.Thread(target=store.add, args=[range(i, i + 1)]) for i in (0, 1)]
        for step in threading.Thread.start, threading.Thread.join:
            for thread in threads:
                step(thread)
        assert store.wait() == engine.load(turn) == 2


def test_a_store_whose_copy_failed_publishes_nothing(small, engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CpuMover, "store", lambda *_: 1 / 0)
        with pytest.raises(Error, match="the copy failed"):
            engine.store("a", 2)
        store = engine.begin("b", 2, range(1))
        with pytest.raises(Error):
            engine.store("c", 2)  # it runs after that first layer
    store.add(range(1, 2))
    assert store.wait() == engine.load("a") == engine.load("b") == 0
    eventually(lambda: small.status().used_bytes == 0)
