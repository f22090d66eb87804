"""The disk tier. Pages are appended to segments, and the least recently used segment leaves whole.

Nothing is written over, and a page is believed only if its checksum is right, so writes may reach
the disk in any order or in part. docs/tiers.md has the format.
"""

import errno
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..directory import PathLike
from ..keys import Keys
from ..space import ALIGN, Space
from .checks import Words, checksums, full_names, hashes, tag
from .disk_files import (
    BLOCK,
    ENTRY,
    KEYS,
    PAGES,
    Entries,
    Flushes,
    Folder,
    footprint,
    whole_blocks,
    write,
)
from .disk_index import NOWHERE, Index, Spots, spots_of
from .disk_io import CHUNK, Mover
from .tier import ABSENT, Offsets

MAX_SEGMENT = 2**28
READERS = 8


@dataclass(slots=True)
class Segment:
    used: int  # when; it outlives the process as the time of the segment's keys file
    page_bytes: int = 0
    entries: int = 0

    @property
    def footprint(self) -> int:
        return int(footprint(self.page_bytes, self.entries))


class Disk:
    """A `Tier` in at most `size` bytes of `folder`."""

    @staticmethod
    def prepare(folder: PathLike, size: int) -> None:
        """Make the directory, or say why it will not do."""
        Folder(folder, size).close()

    def __init__(self, arena: NDArray[np.uint8], folder: PathLike, size: int) -> None:
        self.counts = Counter(damaged_pages=0, write_errors=0, written_bytes=0, evicted_pages=0)
        self._arena, self._mover, self._size = arena, Mover(arena), size
        self._segment_bytes = min(max(size // 64, 2**16), MAX_SEGMENT)
        self._folder = Folder(folder, size)
        self._readers = ThreadPoolExecutor(READERS, "kvstore-disk")
        self._lock = threading.Lock()  # guards the index, and is never held over I/O
        self._writing = threading.Lock()  # its holder alone changes files and `_segments`
        self._flushes = self._folder.flushes or Flushes()
        self._saved = self._folder.flushes is not None
        self._segments: dict[int, Segment] = {}
        self._open: int | None = None  # the segment that is being filled
        self._last = max(numbers := self._folder.segments(), default=0)
        for number in numbers:
            try:
                keys, pages = (self._folder.stat(name.format(number)) for name in (KEYS, PAGES))
                entries = -(-keys.st_size // ENTRY.itemsize)
                self._segments[number] = Segment(keys.st_mtime_ns, pages.st_size, entries)
            except FileNotFoundError:
                self._folder.remove(number)
        self._taken = sum(segment.footprint for segment in self._segments.values())
        if not self._saved:  # the lost header may have told of a flush
            self.counts["damaged_pages"] += sum(each.entries for each in self._segments.values())
            self._remove_all()
        self._shrink()
        self._load()

    def find(self, space: Space, keys: Keys) -> NDArray[np.int8]:
        spots = self._look_up(hashes(full_names(space, keys))[0])
        return np.where(spots == NOWHERE, ABSENT, spots & 1).astype(np.int8)

    def put(self, space: Space, encoding: int, keys: Keys, offsets: Offsets) -> None:
        (names, salts), room = hashes(full_names(space, keys)), space.room_as(encoding)
        with self._writing:
            held, epoch = self._look_up(names), self._flushes.epoch
            spared = set((held >> 32).tolist())  # a chain's tail never pushes out its head
            firsts = np.sort(np.unique(names, return_index=True)[1])
            new = firsts[held[firsts] == NOWHERE]
            step = max(min(CHUNK, self._segment_bytes) // room, 1)
            for pages in (new[i : i + step] for i in range(0, len(new), step)):
                entries = np.zeros(len(pages), ENTRY)
                entries["name"], entries["epoch"] = names[pages], epoch
                entries["tag"] = tag(space.namespace)
                entries["place"] = np.arange(len(pages)) * room + encoding
                entries["checksum"] = checksums(
                    self._arena, offsets[pages], room, encoding, salts[pages], epoch
                )
                if not self._keep(entries, offsets[pages], room, spared):
                    break
            if len(new):
                self._look_up(names)

    def get(self, space: Space, encoding: int, keys: Keys, offsets: Offsets) -> NDArray[np.bool_]:
        (names, salts), room = hashes(full_names(space, keys)), space.room_as(encoding)
        with self._lock:
            spots = self._find(names)
        spots[spots & 1 != encoding] = NOWHERE
        entries, whole = np.zeros(len(keys), ENTRY), np.zeros(len(keys), bool)

        def read(segment: int, pages: NDArray[np.int64]) -> None:
            at = int(entries["place"][pages[0]]) // ALIGN * ALIGN
            with suppress(OSError), self._folder.open(PAGES.format(segment), direct=True) as fd:
                pages = pages[: self._mover.read(fd, at, offsets[pages], room)]
                epochs = entries["epoch"][pages]
                sums = checksums(self._arena, offsets[pages], room, encoding, salts[pages], epochs)
                whole[pages] = sums == entries["checksum"][pages]

        reads, step = [], max(CHUNK // room, 1)
        try:
            for segment in np.unique(spots[spots != NOWHERE] >> 32).tolist():
                pages = np.flatnonzero(spots >> 32 == segment)
                pages = pages[spots[pages].argsort()]
                at = spots[pages] % 2**32 >> 1
                entries[pages] = self._folder.entries(segment, at[0], at[-1] + 1)[at - at[0]]
                gaps = np.flatnonzero(np.diff(entries["place"][pages]) != room) + 1
                for run in np.split(pages, gaps):
                    for i in range(0, len(run), step):
                        reads.append(self._readers.submit(read, segment, run[i : i + step]))
        finally:
            wait(reads)
        for each in reads:
            each.result()
        if (wrong := (spots != NOWHERE) & ~whole).any():
            with self._lock:
                wrong &= self._find(names) == spots  # not evicted while it was read
                self._index.forget(names[wrong], spots[wrong])  # so it can be put again
                self.counts["damaged_pages"] += int(wrong.sum())
        return whole & (entries["epoch"] > np.uint64(self._flushes.of(space.namespace)))

    def flush(self, namespace: str | None) -> None:
        with self._writing:
            self._flushes, self._saved = self._flushes.after(namespace), False
            try:
                self._save()
            except OSError:  # what cannot be marked as flushed must go
                self.counts["write_errors"] += 1
                self._remove_all()
            self._load()
            self._make_room(0, set())  # for the longer header

    def close(self) -> None:
        self._readers.shutdown()
        with self._writing, suppress(OSError):
            self._end_segment()
        self._folder.close()

    def _find(self, names: Words) -> Spots:
        spots = self._index.find(names)
        gone = [each for each in np.unique(spots >> 32).tolist() if each not in self._segments]
        spots[np.isin(spots >> 32, gone)] = NOWHERE
        return spots

    def _look_up(self, names: Words) -> Spots:
        """Find pages and mark their segments as used, the first page's last of all."""
        with self._lock:
            spots, now = self._find(names), time.time_ns()
            numbers = list(dict.fromkeys((spots[spots != NOWHERE] >> 32).tolist()))
            for i, number in enumerate(numbers):
                self._segments[number].used = now - i
        for i, number in enumerate(numbers):
            with suppress(OSError):
                os.utime(KEYS.format(number), ns=(now, now - i), dir_fd=self._folder.fd)
        return spots

    def _keep(self, entries: Entries, offsets: Offsets, room: int, spared: set[int]) -> bool:
        """Append pages. On a full disk, our oldest pages make way for one more try."""
        for again in True, False:
            try:
                return self._append(entries.copy(), offsets, room, spared)
            except OSError as error:
                self.counts["write_errors"] += 1
                with suppress(OSError):
                    if self._open is not None and not self._segments[self._open].entries:
                        self._remove(self._open)
                    self._end_segment()
                full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not (again and full and self._evict(spared)):
                    break
        return False

    def _append(self, entries: Entries, offsets: Offsets, room: int, spared: set[int]) -> bool:
        size = whole_blocks(len(entries) * room)
        if (most := footprint(size, len(entries))) > self._limit():
            return False
        self._save()
        if self._open and self._segments[self._open].page_bytes + size > self._segment_bytes:
            self._end_segment()
        if not self._make_room(most, spared):
            return False
        if self._open is None:
            self._open = self._last = self._last + 1
            self._segments[self._open] = Segment(time.time_ns())
            self._taken += footprint(0, 0)
        number, segment = self._open, self._segments[self._open]
        at, first, before = segment.page_bytes, segment.entries, segment.footprint
        entries["place"] += at
        segment.page_bytes += size  # even a write that fails may take its room
        try:
            with self._folder.open(PAGES.format(number), os.O_WRONLY | os.O_CREAT, True) as fd:
                self._mover.write(fd, at, offsets, room)
            segment.entries += len(entries)
            with self._folder.open(KEYS.format(number), os.O_WRONLY | os.O_CREAT) as fd:
                write(fd, [entries.tobytes()], first * ENTRY.itemsize)
        finally:
            self._taken += segment.footprint - before
        spots = spots_of(number, np.arange(first, segment.entries), entries["place"])
        with self._lock:
            self._index.add(entries["name"], spots, self._segments)
        spared.add(number)
        self.counts["written_bytes"] += size
        return True

    def _end_segment(self) -> None:
        number, self._open = self._open, None
        if number is not None:
            self._folder.sync(number)

    def _save(self) -> None:
        if not self._saved:
            self._folder.write_header(self._flushes)
            self._saved = True

    def _limit(self) -> int:
        """The room for segments: the size, less the directory, the header and its draft."""
        return self._size - 4 * BLOCK - 2 * 40 * len(self._flushes.tags)

    def _make_room(self, size: int, spared: set[int]) -> bool:
        while self._taken + size > self._limit():
            if not self._evict(spared):
                return False
        return True

    def _evict(self, spared: set[int]) -> bool:
        others = self._segments.keys() - spared
        number = min(others, key=lambda each: self._segments[each].used, default=None)
        if number is not None:
            self.counts["evicted_pages"] += self._segments[number].entries
            self._remove(number)
        return number is not None

    def _remove(self, number: int) -> None:
        with self._lock:
            segment = self._segments.pop(number)
        self._open = None if self._open == number else self._open
        self._folder.remove(number)
        self._taken -= segment.footprint

    def _remove_all(self) -> None:
        for number in list(self._segments):
            self._remove(number)
        os.fsync(self._folder.fd)

    def _shrink(self) -> None:
        """Fit a smaller size. The last segment to go loses only as much of its end as it must."""
        for number, segment in sorted(self._segments.items(), key=lambda item: item[1].used):
            if self._taken <= self._limit():
                break
            others = self._taken - segment.footprint
            starts = self._folder.entries(number, 0, segment.entries)["place"].astype(np.int64)
            starts -= starts % ALIGN
            fits = footprint(starts, np.arange(len(starts))) <= self._limit() - others
            if (kept := int(np.append(fits, False).argmin()) - 1) > 0:
                segment.page_bytes, segment.entries = int(starts[kept]), kept
                self._folder.cut(number, segment.page_bytes, kept)
                self._taken = others + segment.footprint
            else:
                self._remove(number)

    def _load(self) -> None:
        """Index the pages that no flush covers, and remove the segments that have none."""
        flushed = np.array([*sorted(self._flushes.tags.items()), (2**32, 0)], np.uint64)
        tags, epochs, everything = *flushed.T.copy(), np.uint64(self._flushes.everything)
        total, count = sum(each.entries for each in self._segments.values()), 0
        names, spots = np.empty(total, np.uint64), np.empty(total, np.int64)

        def live(number: int) -> tuple[Words, Spots]:
            entries = self._folder.entries(number, 0, self._segments[number].entries)
            at = tags.searchsorted(entries["tag"])
            floors = np.where(tags[at] == entries["tag"], epochs[at], everything)
            kept = np.flatnonzero(entries["epoch"] > floors)
            return entries["name"][kept], spots_of(number, kept, entries["place"][kept])

        numbers = list(self._segments)
        for number, (more, where) in zip(numbers, self._readers.map(live, numbers), strict=True):
            names[count : count + len(more)], spots[count : count + len(more)] = more, where
            count += len(more)
            if not len(more):
                self._remove(number)
        index = Index()
        index.add(names[:count], spots[:count], numbers)
        self._index = index
