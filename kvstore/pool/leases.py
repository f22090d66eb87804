"""Leases, each kept in a file of its own so that it outlasts the daemon, and damaged records."""

import os
import struct
import zlib
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ..directory import Directory, lease_name
from ..errors import Error
from .index import Pages

HELD = np.dtype([("offset", "<i8"), ("size", "<u4"), ("page", "<i4")])  # `page` for the seal
SUMS = struct.Struct("<QQ")  # of the entries, and of the records that are not yet sealed


def _sum(held: NDArray[np.void]) -> int:
    return int(np.add.reduce(held.view("<u8"), initial=1))


class Leases:
    """Open them before the index: they mend the records that they hold."""

    def __init__(self, directory: Directory, records: NDArray[np.void]) -> None:
        self._directory, self._records = directory, records
        self._places = records.view(HELD)[2:]  # every fourth is a record's offset, size and seal
        self.by_client: dict[int, dict[int, Pages]] = {}
        for client, number in directory.leases():
            data = directory.file(lease_name(client, number)).read_bytes()
            self.by_client.setdefault(client, {})[number] = self._recover(data)

    def _describe(self, pages: Pages) -> tuple[NDArray[np.void], int]:
        """Where the pages lie, and a checksum of those records that no seal vouches for."""
        held = self._places.take(np.multiply(pages, 4, dtype=np.intp))
        seals, unsealed = held["page"], 0
        if np.count_nonzero(seals) < len(pages):
            unsealed = zlib.crc32(self._records.take(pages[seals == 0]).tobytes())
        seals[:] = pages
        return held, unsealed

    def _recover(self, data: bytes) -> Pages:
        """A damaged record is void, but keeps the room that its client was given."""
        held = np.frombuffer(data, HELD, len(data) // HELD.itemsize)[1:]
        if not len(held) or (sums := SUMS.unpack_from(data))[0] != _sum(held):
            return np.empty(0, np.int32)  # cut short, so never granted
        pages, records = held["page"].copy(), self._records
        found, unsealed = self._describe(pages)
        void = (found != held) | ((unsealed != sums[1]) & (records["seal"][pages] == 0))
        at, held = pages[void], held[void]
        records["key_bytes"][at] = records["seal"][at] = 0
        records["offset"][at], records["size"][at] = held["offset"], held["size"]
        return pages

    def of(self, client: int) -> dict[int, Pages]:
        return self.by_client.get(client, {})

    def pages(self) -> Pages:
        """Every leased page, once for each lease on it."""
        held = (pages for leases in self.by_client.values() for pages in leases.values())
        return np.concatenate([np.empty(0, np.int32), *held])

    def add(self, client: int, number: int, pages: Pages) -> None:
        """Even if this raises, the lease stands until `remove`."""
        self.by_client.setdefault(client, {})[number] = pages
        held, unsealed = self._describe(pages)
        sums = SUMS.pack(_sum(held), unsealed)
        fd = self._directory.open(lease_name(client, number), create=True)
        try:
            if os.writev(fd, [sums, held.view("<u8").data]) < len(sums) + held.nbytes:
                raise Error(f"no room is left in {self._directory.path} to record a lease")
        finally:
            os.close(fd)

    def remove(self, client: int, number: int) -> Pages:
        with suppress(FileNotFoundError):
            os.unlink(lease_name(client, number), dir_fd=self._directory.fd)
        pages = self.by_client[client].pop(number)
        if not self.by_client[client]:
            del self.by_client[client]
        return pages
