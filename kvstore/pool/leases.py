"""Leases, each kept in a file of its own so that it outlasts the daemon."""

import os
from contextlib import suppress

import numpy as np

from ..directory import Directory, lease_name
from ..errors import Error
from .index import Pages


class Leases:
    def __init__(self, directory: Directory, max_pages: int) -> None:
        self._directory = directory
        self.by_client: dict[int, dict[int, Pages]] = {}
        for client, number in directory.leases():
            data = directory.file(lease_name(client, number)).read_bytes()
            pages = np.frombuffer(data, np.int32, len(data) // 4)  # short if never granted
            self.by_client.setdefault(client, {})[number] = pages[
                (pages >= 0) & (pages < max_pages)
            ]

    def of(self, client: int) -> dict[int, Pages]:
        return self.by_client.get(client, {})

    def pages(self) -> Pages:
        """Every leased page, once for each lease on it."""
        held = (pages for leases in self.by_client.values() for pages in leases.values())
        return np.concatenate([np.empty(0, np.int32), *held])

    def add(self, client: int, number: int, pages: Pages) -> None:
        """Even if this raises, the lease stands until `remove`."""
        self.by_client.setdefault(client, {})[number] = pages
        fd = self._directory.open(lease_name(client, number), create=True)
        try:
            if os.write(fd, pages.data) < pages.nbytes:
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
