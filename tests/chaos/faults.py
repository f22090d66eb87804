"""The faults. To add one, write a function of the campaign that leaves every process running."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil

from kvstore.directory import RECORDS
from kvstore.pool.index import RECORD

from . import daemon
from .board import Phase
from .campaign import HANG_S, OWN, Failure


class Fault(NamedTuple):
    strike: object
    weight: int
    spares_daemon: bool


FAULTS = {}


def fault(weight, spares_daemon=True):
    return lambda strike: FAULTS.setdefault(strike.__name__, Fault(strike, weight, spares_daemon))


def victim(c):
    return c.random.choice(c.engines[1:])


def kill_in(c, members, phase, how):
    """Kill the first of these that is caught in a phase."""

    def catch():
        return next((member for member in members if c.caught(member, phase)), None)

    c.kill(member := c.until(catch, f"a process to be {phase.name}", 0.0002), how)
    return member


def ended(c, cause):
    """The daemon must give up by itself, and say why."""
    c.daemon.process.join(HANG_S)
    if not c.daemon.process.exitcode or cause not in c.log.read_text():
        raise Failure(f"the daemon did not end with {cause!r}: {c.log.read_text()}")
    c.daemon.kill()


def only_misses(c):
    c.progress("turns", 2)
    before = c.total("verified"), c.total("stored")
    c.progress("turns", 3)
    if before != (c.total("verified"), c.total("stored")):
        raise Failure("an engine was served by a daemon that cannot serve it")


@fault(12, spares_daemon=False)
def kill_the_daemon(c):
    kill_in(c, [c.daemon], Phase.ANSWERING, "the daemon in mid-request")
    c.progress("turns")
    c.start_daemon()


@fault(6, spares_daemon=False)
def kill_the_daemon_in_recovery(c):
    c.tell(c.engines, "hold")
    c.kill(c.daemon, "the daemon at a random moment")
    while not c.daemon.process:
        c.launch_daemon()
        c.until(lambda: c.daemon.row.phase or c.ready(), "a recovery", 0.0001)
        time.sleep(c.random.uniform(0, 0.002))
        if c.caught(c.daemon, Phase.RECOVERING):
            c.kill(c.daemon, "the daemon in recovery")
            break
        c.kill(c.daemon, "the daemon at a random moment")
    c.start_daemon()
    c.churn()
    c.tell(c.engines, "finish")


@fault(12, spares_daemon=False)
def kill_the_daemon_after_acknowledgements(c):
    """Eviction is no excuse here: the engines only load, and these stores go into free room."""
    c.switches.read_only = True
    c.progress("turns", 2)
    with c.client() as (client, group), ThreadPoolExecutor(1) as thread:
        group.store(c.fresh(OWN.longest // 2)).wait()
        prompts = [c.fresh(8) for _ in range(client.flush(OWN.name) // 8)]
        counts = thread.map(lambda keys: (keys, group.store(keys).wait()), prompts)
        acknowledged = [next(counts) for _ in range(c.random.randint(0, len(prompts) // 4))]
        kill_in(c, [c.daemon], Phase.ANSWERING, "the daemon in mid-request")
        acknowledged += counts
        c.start_daemon()
        for keys, count in acknowledged:
            if count:
                with group.cache.match(keys) as hit:
                    group.verify(keys, hit, c.own.row)
                if len(hit) < count:
                    raise Failure(f"{count - len(hit)} acknowledged pages were lost")
                c.figures["acknowledged pages loaded after a kill"] += count
    c.switches.read_only = False


@fault(12)
def kill_a_writer(c):
    c.start_engine(kill_in(c, c.engines[1:], Phase.STORING, "a writer in mid-copy"))


@fault(12)
def kill_a_reader(c):
    c.start_engine(
        kill_in(c, c.random.sample(c.engines[1:], 2), Phase.LOADING, "a reader in mid-copy")
    )


@fault(8)
def kill_a_rank(c):
    c.kill(member := c.random.choice(c.engines[2:4]), "one rank of two")
    c.progress("turns", 3)
    c.start_engine(member)


@fault(3)
def fork_a_client(c):
    """The child must not keep its dead parent's leases, except the hit that it took over."""
    c.tell([member := victim(c)], "hold")
    child = psutil.Process(*c.tell([member], "fork"))
    try:
        c.kill(member, "a client that had forked")
        c.churn()
        c.tell([member], "load_held")
    finally:
        child.kill()
    c.start_engine(member)


@fault(4)
def stop_a_client(c):
    c.tell([member := c.random.choice(c.engines)], "hold")
    c.stop(member)
    c.churn()
    member.os.resume()
    c.tell([member], "finish")


@fault(2)
def stop_the_daemon(c):
    c.stop(c.daemon)
    only_misses(c)
    c.daemon.os.resume()


@fault(2)
def lose_replies(c):
    c.switches.lost = 0.2
    c.progress("turns", 10)
    c.switches.lost = 0


@fault(2)
def delay_replies(c):
    c.switches.late = 0.1
    c.progress("turns", 20)
    c.switches.late = 0


@fault(2)
def lease_the_whole_pool(c):
    with c.client() as (client, group):
        hits = []

        def lease_more():
            stored = group.store(keys := c.fresh()).wait()
            hits.append((keys, group.cache.match(keys)))
            return not stored

        c.until(lease_more, "the pool to fill")
        c.progress("turns", 5)
        for keys, hit in hits:
            group.verify(keys, hit, c.own.row)
        client.flush(OWN.name)


@fault(3)
def flush(c):
    c.tell([member := victim(c)], "hold")
    with c.client() as (client, _):
        for namespace in c.random.choices([None, "small", "ranks"], k=4):
            client.flush(namespace)
            c.progress("turns")
    c.tell([member], "finish")


def damaging(c, damage):
    """Hurt the records between two daemons, while every engine holds a hit and a reservation."""
    c.tell(c.engines, "hold")
    c.kill(c.daemon, "the daemon at a random moment")
    c.start_daemon(damaged=damage(c.pool / RECORDS))
    c.churn()
    c.tell(c.engines, "finish")


@fault(3, spares_daemon=False)
def damage_records(c):
    def damage(path):
        records = np.memmap(path, np.uint8, "r+").reshape(-1, RECORD.itemsize)
        noise = np.random.default_rng(c.random.getrandbits(32))
        hit = np.flatnonzero(noise.random(len(records)) < c.random.choice([0.02, 0.5]))
        bits = 1 << noise.integers(8, size=len(hit), dtype=np.uint8)
        records[hit, noise.integers(RECORD.itemsize, size=len(hit))] ^= bits
        records[hit[::8]] = noise.integers(c.random.choice([1, 256]), size=records[hit[::8]].shape)
        return len(hit)

    damaging(c, damage)


@fault(2, spares_daemon=False)
def cut_the_records_short(c):
    def damage(path):
        os.truncate(path, c.random.randrange(path.stat().st_size // 8))
        return 0

    damaging(c, damage)


@fault(1, spares_daemon=False)
def run_another_protocol(c):
    c.kill(c.daemon, "the daemon at a random moment")
    c.start_daemon(daemon.another_protocol)
    only_misses(c)
    c.kill(c.daemon, "the daemon at a random moment")
    c.start_daemon()


@fault(1, spares_daemon=False)
def run_another_format(c):
    c.kill(c.daemon, "the daemon at a random moment")
    c.launch_daemon(daemon.another_format)
    ended(c, "has format")
    c.start_daemon()


@fault(1, spares_daemon=False)
def replace_the_pool(c):
    """Hits on the old pool still load, and engines miss until they attach to the new one."""
    c.audit()  # or a leak would go with the old pool
    c.tell(c.engines, "hold")
    c.stop(c.daemon)
    for path in c.pool.iterdir():
        path.unlink()
    if c.random.random() < 0.5:  # else it is a mount point, which stays
        c.pool.rmdir()
    c.daemon.os.resume()
    ended(c, "was removed")
    only_misses(c)
    c.start_daemon()
    c.churn()
    only_misses(c)
    c.tell(c.engines, "finish")
    c.tell(c.engines, "attach")
