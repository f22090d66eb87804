"""Faults of the lower tiers. Each gives the daemon a tier, hurts it, and takes it away again."""

import ctypes
import os
import resource
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from bench.network import NEW_NETWORK, loopback_only
from kvstore.keys import Keys
from kvstore.protocol import Write

from ..cluster.mooncake import ADDRESS, Mooncake
from .campaign import OWN
from .faults import fault

DISK_BYTES, LENT_BYTES, NEW_MOUNTS = 2**26, 2**28, 0x20000
PRIVILEGED = not subprocess.call("unshare --net --mount true 2>/dev/null", shell=True)
TIER_FAULTS = []


def tier_fault(possible=True):
    def add(strike):
        if possible:
            TIER_FAULTS.append(strike.__name__)
            fault(1, spares_daemon=False)(strike)

    return add


# Changes to the daemon, which run in its process.


def options(**values):
    os.environ.update({f"KVSTORE_{name.upper()}": str(value) for name, value in values.items()})


def enter_network_of(pid):
    with Path(f"/proc/{pid}/ns/net").open() as network:
        assert not ctypes.CDLL(None).setns(network.fileno(), NEW_NETWORK)


def mount_a_small_disk(folder):
    """Only the daemon's processes see it, and it goes with them."""
    assert not ctypes.CDLL(None).unshare(NEW_MOUNTS)
    subprocess.check_call(["mount", "--make-rprivate", "/"])
    subprocess.check_call(
        ["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES},mode=700", "-", folder]
    )


class Tier:
    def __init__(self, c, name, changes):
        self.c, self.name, self.changes = c, name, changes

    def restart(self, changes=None):
        self.c.kill(self.c.daemon, "the daemon at a random moment")
        self.c.start_daemon(*self.changes if changes is None else changes)

    def process(self):
        return self.c.until(self.c.daemon.os.children, "the tier's process")[0]

    def rises(self, *names, meanwhile=lambda: None):
        """Wait until one of the tier's counts does."""
        with self.c.client() as (client, _):

            def total():
                counts = client.status().tiers[0].counts
                return sum(counts.get(name, 0) for name in names)

            before = total()
            self.c.until(lambda: meanwhile() or total() > before, f"more {names[0]}", 0.05)

    def serves(self):
        """The engines load what it brings up, unawares. Here a page is known to come from it."""
        self.c.tell(self.c.engines, "rest")  # or they would evict it before it went down
        with self.c.client() as (client, group):
            ballast = Write(group.cache.space, Keys.pack(self.c.fresh()), 0, OWN.longest)

            def round_trip():
                group.store(keys := self.c.fresh(32)).wait()
                time.sleep(0.2)
                if (room := client.reserve(ballast)) and room.lease:
                    room.lease.release()
                with group.cache.match(keys, wait=2) as hit:
                    group.verify(keys, hit, self.c.own.row)
                start, stop = hit.tiers.get(self.name, (0, 0))
                return max(min(stop, len(hit)) - start, 0)

            pages = self.c.until(round_trip, f"a hit from the {self.name} tier")
        self.c.figures[f"pages awaited from the {self.name} tier"] += pages
        self.c.tell(self.c.engines, "rest", False)
        self.c.progress("verified")


@contextmanager
def tier(c, name, *changes):
    (it := Tier(c, name, changes)).restart()
    try:
        it.serves()
        it.rises("fetched_bytes")
        yield it
        it.serves()
    except BaseException:
        c.daemon.kill()
        raise
    it.restart(())


@contextmanager
def disk(c, *changes):
    with tempfile.TemporaryDirectory(prefix="kvstore-chaos-", ignore_cleanup_errors=True) as folder:
        given = partial(options, disk=folder, disk_size=DISK_BYTES)
        with tier(c, "disk", given, *(partial(change, folder) for change in changes)) as it:
            yield it, Path(folder)


@contextmanager
def cluster(c):
    with loopback_only(), Mooncake("--client_ttl=3") as nodes:
        peer, given = nodes.peer(LENT_BYTES), partial(options, cluster=ADDRESS, cluster_memory=0)
        with tier(c, "remote", partial(enter_network_of, os.getpid()), given) as it:
            yield it, nodes, peer


def damage_files(c, damage):
    """Under a running tier, and again between two."""
    with disk(c) as (it, folder):

        def strike(pattern):
            for path in folder.glob(pattern):
                with suppress(FileNotFoundError), path.open("r+b") as file:
                    damage(file.fileno(), os.fstat(file.fileno()).st_size)

        it.rises("damaged_pages", meanwhile=partial(strike, "*.*s"))  # pages and keys
        it.serves()
        it.process().suspend()
        strike(c.random.choice(["*.keys", "*.pages", "*"]))
        it.restart()


@tier_fault()
def flip_bits_on_disk(c):
    def damage(fd, size):
        for at in c.random.sample(range(size), min(size, 4)):
            for byte in os.pread(fd, 1, at):
                os.pwrite(fd, bytes([byte ^ 1 << c.random.randrange(8)]), at)

    damage_files(c, damage)


@tier_fault()
def cut_files_on_disk(c):
    damage_files(c, lambda fd, size: os.ftruncate(fd, c.random.randint(0, size)))


@tier_fault(PRIVILEGED)
def fill_the_disk(c):
    with disk(c, mount_a_small_disk) as (it, folder):
        ballast = Path(f"/proc/{c.daemon.os.pid}/root{folder}/ballast")

        def fill():
            with suppress(OSError), ballast.open("ab", buffering=0) as file:
                while file.write(bytes(2**20)):
                    pass

        it.rises("write_errors", meanwhile=fill)
        with c.client() as (client, _):
            fill()
            client.flush("small")
        c.progress("verified", 10)
        ballast.unlink()


@tier_fault()
def fail_the_disks_writes(c):
    with disk(c) as (it, _):
        before = it.process().rlimit(resource.RLIMIT_FSIZE)
        it.process().rlimit(resource.RLIMIT_FSIZE, (0, before[1]))
        it.rises("write_errors")
        c.progress("verified", 10)
        it.process().rlimit(resource.RLIMIT_FSIZE, before)


@tier_fault()
def stop_and_kill_a_tier(c):
    with disk(c) as (it, _):
        (process := it.process()).suspend()
        c.progress("stored", 10)
        process.resume()
        it.serves()
        process.kill()
        c.figures["kills of a tier's process"] += 1


def in_mid_transfer(c, victim):
    """With the peer stopped, the tier's transfers are under way and stay so."""
    with cluster(c) as (it, nodes, peer):
        peer.send_signal(signal.SIGSTOP)
        c.progress("turns", 20)
        nodes.kill(peer if victim == "peer" else nodes.master)
        c.figures[f"kills of the cluster's {victim}"] += 1
        peer.send_signal(signal.SIGCONT)
        it.rises("read_errors", "write_errors", "errors")
        c.progress("verified", 10)
        nodes.peer(LENT_BYTES) if victim == "peer" else nodes.start()


@tier_fault(PRIVILEGED and find_spec("mooncake"))
def kill_the_master(c):
    in_mid_transfer(c, "master")


@tier_fault(PRIVILEGED and find_spec("mooncake"))
def kill_a_peer(c):
    in_mid_transfer(c, "peer")
