"""The real kvstore-server, watched, and with whatever the campaign changes in it."""

import os
import random
import time

import numpy as np

from kvstore import directory, protocol
from kvstore.connectors.engines import around
from kvstore.pool import eviction
from kvstore.pool.index import RECORD
from kvstore.pool.pool import Pool
from kvstore.server import counts
from kvstore.server.cli import main
from kvstore.server.service import Service

from .board import Phase, mark
from .engine import TIMEOUT_S


def publish_before_the_copy_ends():
    @around(Pool, "reserve")
    def _(reserve, pool, space, keys, write, now, lease, *args, **options):
        room = reserve(pool, space, keys, write, now, lease, *args, **options)
        if (pages := pool.leases.of(lease[0]).get(lease[1])) is not None:
            pool.index.publish(pages)
        return room


def reuse_a_leased_page():
    @around(Pool, "match")
    def _(match, pool, spaces, keys, now, lease=None, *args, **options):
        found = match(pool, spaces, keys, now, lease, *args, **options)
        if lease and found.length:
            pool.release(*lease)
            pool.leases.add(*lease, np.empty(0, np.int32))
        return found


def another_protocol():
    protocol.VERSION += 1


def another_format():
    directory.FORMAT += 1


BUGS = {bug.__name__: bug for bug in (publish_before_the_copy_ends, reuse_a_leased_page)}


def published(path):
    """Which records are sealed, as docs/format.md says."""
    records = np.fromfile(path / directory.RECORDS, RECORD)
    return (records["seal"] != 0) & (records["key_bytes"] != 0)


def run(arguments, log, row, switches, changes):
    with log.open("a") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    os.nice(5)
    counts.RECENT_REQUESTS = eviction.VISITS = 1024  # so that these tables soon stop growing
    for change in changes:
        change()
    mark(row, Pool, "__init__", Phase.RECOVERING)
    mark(row, Service, "handle", Phase.ANSWERING)

    @around(Pool, "__init__")
    def _(recover, pool, folder, *args, **options):
        before = published(folder.path)
        recover(pool, folder, *args, **options)
        pool.check()
        after = published(folder.path)[: len(before)]
        row.verified += int(before.sum())
        row.wrong += int((before & ~after).sum())

    @around(Service, "handle")
    def _(handle, *args, **options):
        reply = handle(*args, **options)
        if reply and random.random() < switches.late:
            time.sleep(1.5 * TIMEOUT_S)
        return None if random.random() < switches.lost else reply

    main(arguments, prog_name="kvstore-server")
