"""A pool with its daemon and engines, the means to hurt them, and the checks that they are well."""

import logging
import multiprocessing
import random
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, suppress

import psutil

from kvstore import Client
from kvstore.directory import Directory
from kvstore.space import ALIGN

from ..support import chain
from . import daemon, engine
from .board import Row, Switches
from .engine import Group, Model

POOL_BYTES = 8 * 2**20  # about a third of what the engines want
HANG_S = 30
GROWTH_BYTES = 3 * 2**20
MODELS = [
    Model("small", 272, 1024),  # its first process is never killed, to show that memory is flat
    Model("small", 272, 1024),
    Model("ranks", 2048, 64, rank=0, ranks=2),
    Model("ranks", 2048, 64, rank=1, ranks=2),
    Model("hybrid", 40_000, 12, window=2),
]
OWN = Model("campaign", 4096, POOL_BYTES // 4096)

# A process forked from one that has the imports starts in milliseconds.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__])


class Failure(Exception):
    pass


class Member:
    """A place in the campaign, which a new process takes when the last is killed."""

    def __init__(self, name):
        self.name, self.row = name, processes.RawValue(Row)
        self.process = self.os = None

    def start(self, target, *args):
        self.row.phase = 0
        self.process = processes.Process(target=target, args=args)
        self.process.start()
        with suppress(psutil.NoSuchProcess):  # some are meant to refuse to start
            self.os = psutil.Process(self.process.pid)

    def kill(self):
        if process := self.process:
            self.process = None
            process.kill()
            process.join()
            process.close()

    def memory(self):
        info = self.os.memory_info()
        return info.rss - info.shared  # without the arena


class Campaign:
    def __init__(self, folder, seed, options=(), bugs=()):
        self.folder, self.pool, self.log = folder, folder / "pool", folder / "log"
        self.random, self._options, self._bugs = random.Random(seed), options, bugs
        self.switches = processes.RawValue(Switches)
        self.daemon, self.own = Member("the daemon"), Member("the campaign")
        self.engines = [Member(f"engine {i} ({model.name})") for i, model in enumerate(MODELS)]
        self.figures, self.memory, self._descriptors = Counter(), defaultdict(list), {}

    def __enter__(self):
        logging.disable(logging.WARNING)
        with ExitStack() as stack:
            for member in self.daemon, *self.engines:
                stack.callback(member.kill)
            self.start_daemon()
            for member in self.engines:
                self.start_engine(member)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def total(self, counter):
        return sum(getattr(member.row, counter) for member in (self.own, *self.engines))

    def check(self):
        if wrong := self.total("wrong"):
            raise Failure(f"{wrong} wrong pages")
        for member in self.daemon, *self.engines:
            if member.process and (code := member.process.exitcode) is not None:
                raise Failure(f"{member.name} crashed with status {code}\n{self.log.read_text()}")

    def until(self, condition, what, pause=0.002):
        deadline = time.monotonic() + HANG_S
        while not (result := condition()):
            self.check()
            if time.monotonic() > deadline:
                raise Failure(f"after {HANG_S} s, still waiting for {what}")
            time.sleep(pause)
        return result

    def progress(self, counter, more=1):
        """Wait until every running engine has raised a counter."""
        for member, before in [(m, getattr(m.row, counter)) for m in self.engines if m.process]:
            self.until(
                lambda m=member, goal=before + more: getattr(m.row, counter) >= goal,
                f"{member.name} to add to its {counter}",
            )

    def launch_daemon(self, *changes):
        self.log.write_text("")
        arguments = ["--pool", str(self.pool), "--size", str(POOL_BYTES), "--max-pages", "16384"]
        row, changes = self.daemon.row, [*self._bugs, *changes]
        self.daemon.start(
            daemon.run, [*arguments, *self._options], self.log, row, self.switches, changes
        )

    def ready(self):
        return "ready" in self.log.read_text()

    def start_daemon(self, *changes, damaged=0):
        """Its recovery may drop as many published pages as there are `damaged` records."""
        self.launch_daemon(*changes)
        self.until(self.ready, "the daemon to start")
        lost, self.daemon.row.wrong = self.daemon.row.wrong, 0
        if lost > damaged:
            raise Failure(f"recovery lost {lost} published pages, with {damaged} records damaged")

    def start_engine(self, member):
        member.line, theirs = processes.Pipe()
        model, seed = MODELS[self.engines.index(member)], self.random.random()
        with theirs:
            member.start(engine.run, theirs, self.pool, model, member.row, self.switches, seed)

    def tell(self, members, *order):
        """Have engines run one of `Engine`'s methods, between two turns."""
        for member in members:
            member.line.send(order)
        for member in members:
            self.until(member.line.poll, f"{member.name} to {order[0]}")
        return [member.line.recv() for member in members]

    def stop(self, member):
        member.os.suspend()
        self.until(lambda: member.os.status() == psutil.STATUS_STOPPED, "a stop", 0.0001)

    def caught(self, member, phase):
        """Whether the process is now stopped in that phase. If not, it runs on."""
        if member.row.phase == phase:
            self.stop(member)
            if member.row.phase == phase:
                return True
            member.os.resume()
        return False

    def kill(self, member, how):
        member.kill()
        self.figures["kills"] += 1
        self.figures[f"kills of {how}"] += 1

    @contextmanager
    def client(self):
        """The campaign's own cache, which is patient."""
        with Client(self.pool, HANG_S) as client, (group := Group(client, OWN)).cache:
            yield client, group

    def fresh(self, count=OWN.longest):
        return chain(self.random.random(), count)

    def churn(self):
        """Overwrite all room that is not leased."""
        with self.client() as (client, group):
            group.store(self.fresh()).wait()
            client.flush(OWN.name)

    def audit(self):
        """With the engines at rest, nothing may stay leased, taken or open."""
        self.tell(self.engines, "rest")
        with Client(self.pool, HANG_S) as client:

            def clean():
                now = client.status()
                room = sum(s.pages * -(-s.page_bytes // ALIGN) * ALIGN for s in now.spaces)
                left = now.leased_pages, now.used_bytes - room, Directory(self.pool).leases()
                return not any(left) and now.clients <= len(self.engines) + len(now.tiers)

            self.until(clean, "leaked leases, room or clients to go", 0.02)
            for member in self.daemon, *self.engines:
                self._count_descriptors(member)
                self.memory[member.name, member.os.pid].append(member.memory())
        self.tell(self.engines, "rest", False)
        self.figures["audits"] += 1

    def _count_descriptors(self, member):
        """Each audit allows as many as the first found."""
        most = self._descriptors.setdefault(member.name, member.os.num_fds())
        self.until(lambda: member.os.num_fds() <= most, f"{member.name}'s leaked descriptors to go")

    def growth(self, member):
        """A process's memory after the first quarter of its audits, and at the last."""
        samples = self.memory[member.name, member.os.pid]
        early, late = samples[len(samples) // 4], samples[-1]
        if late - early > GROWTH_BYTES:
            raise Failure(f"{member.name}'s memory grew: {samples}")
        return f"{early / 2**20:.1f} MiB, then {late / 2**20:.1f} MiB"
