"""The disk tier's directory: its lock, its header, and the two files of each segment."""

import errno
import fcntl
import os
import re
import shutil
import stat
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from ..directory import Format, PathLike
from ..errors import BadInput, Error
from ..sizes import size_text
from .checks import tag

FORMAT = 1
BLOCK = 4096  # direct I/O moves whole blocks
MIN_SIZE = 2**20
HEADER, DRAFT = "kvstore.disk", "kvstore.disk.draft"
PAGES, KEYS = "kvstore.disk.{:010}.pages", "kvstore.disk.{:010}.keys"
SEGMENT = re.compile(r"kvstore\.disk\.([0-9]{10})\.(pages|keys)")

# A page's offset is a multiple of 64, so `place` holds it and the encoding.
ENTRY = np.dtype(
    [("name", "<u8"), ("checksum", "<u8"), ("epoch", "<u8"), ("tag", "<u4"), ("place", "<u4")]
)
Entries = NDArray[np.void]


class Flushes(msgspec.Struct):
    """A flush ends an epoch. These are the last that ended: for all, and for each tag since."""

    everything: int = 0
    tags: dict[int, int] = {}

    @property
    def epoch(self) -> int:
        return max(self.tags.values(), default=self.everything) + 1

    def of(self, namespace: str) -> int:
        return self.tags.get(tag(namespace), self.everything)

    def after(self, namespace: str | None) -> "Flushes":
        if namespace is None:
            return Flushes(self.epoch)
        return Flushes(self.everything, self.tags | {tag(namespace): self.epoch})


class Header(Format, frozen=True):
    flushes: Flushes


def whole_blocks(size: Any) -> Any:
    return -(-size // BLOCK) * BLOCK


def footprint(page_bytes: Any, entries: Any) -> Any:
    """The disk that a segment takes. One more block stands for the file system's own records."""
    return whole_blocks(page_bytes) + whole_blocks(entries * ENTRY.itemsize) + BLOCK


class Folder:
    """An open, checked and locked directory. Files of other names are left alone."""

    def __init__(self, path: PathLike, size: int) -> None:
        self.path = path
        if size < MIN_SIZE:
            raise BadInput(f"--disk-size is {size_text(size)}; give at least {size_text(MIN_SIZE)}")
        try:
            with suppress(FileExistsError):
                Path(path).mkdir(0o700, parents=True)
            self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise BadInput(f"cannot use {path} for --disk: {error.strerror}") from None
        self.close = weakref.finalize(self, os.close, self.fd)
        try:
            self._check(size)
            self._lock()
            self.flushes = self._read_header()
        except BaseException:
            self.close()
            raise

    def _check(self, size: int) -> None:
        info = os.fstat(self.fd)
        if info.st_mode & 0o022 or info.st_uid != os.geteuid():
            raise BadInput(
                f"others may write to {self.path} (owner {info.st_uid}, mode "
                f"{stat.S_IMODE(info.st_mode):o}); give --disk a directory of yours, with mode 700"
            )
        if size > (total := shutil.disk_usage(self.path).total):
            raise BadInput(
                f"--disk-size is {size_text(size)}, but the file system of {self.path} has "
                f"{size_text(total)} in all; give a smaller size"
            )

    def _lock(self) -> None:
        for _ in range(20):  # the last daemon's process may still be on its way out
            with suppress(BlockingIOError):
                return fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.05)
        raise Error(f"another daemon uses {self.path}; give each its own --disk directory")

    def _read_header(self) -> Flushes | None:
        """None if there is no whole header."""
        try:
            with self.open(HEADER) as fd:
                text, _, checksum = os.read(fd, os.fstat(fd).st_size).partition(b"\n")
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO):
                return None
            raise Error(f"cannot read {Path(self.path, HEADER)}: {error.strerror}") from None
        if checksum != xxh3_64_hexdigest(text).encode():
            return None
        if (found := msgspec.json.decode(text, type=Format).format) != FORMAT:
            raise Error(
                f"{self.path} has disk format {found} and this kvstore reads {FORMAT}; "
                "use the release that made it, or another directory"
            )
        return msgspec.json.decode(text, type=Header).flushes

    def write_header(self, flushes: Flushes) -> None:
        text = msgspec.json.encode(Header(FORMAT, flushes))
        with self.open(DRAFT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
            write(fd, [text + b"\n" + xxh3_64_hexdigest(text).encode()], 0)
            os.fsync(fd)
        os.replace(DRAFT, HEADER, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        os.fsync(self.fd)

    @contextmanager
    def open(self, name: str, flags: int = os.O_RDONLY, direct: bool = False) -> Iterator[int]:
        fd = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self.fd)
        try:
            if direct:
                with suppress(OSError):  # a few file systems lack it
                    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
            yield fd
        finally:
            os.close(fd)

    def segments(self) -> list[int]:
        names = map(SEGMENT.fullmatch, os.listdir(self.fd))  # noqa: PTH208
        return sorted({int(name[1]) for name in names if name})

    def stat(self, name: str) -> os.stat_result:
        return os.stat(name, dir_fd=self.fd, follow_symlinks=False)

    def entries(self, segment: int, start: int, stop: int) -> Entries:
        """Those that cannot be read are zeros, which name no page."""
        entries = np.zeros(stop - start, ENTRY)
        with suppress(OSError), self.open(KEYS.format(segment)) as fd:
            os.preadv(fd, [entries.view(np.uint8).data], start * ENTRY.itemsize)
        return entries

    def sync(self, segment: int) -> None:
        for name in PAGES, KEYS:
            with self.open(name.format(segment)) as fd:
                os.fsync(fd)
        os.fsync(self.fd)

    def cut(self, segment: int, page_bytes: int, entries: int) -> None:
        for name, size in (KEYS, entries * ENTRY.itemsize), (PAGES, page_bytes):
            with self.open(name.format(segment), os.O_WRONLY) as fd:
                os.ftruncate(fd, min(size, os.fstat(fd).st_size))

    def remove(self, segment: int) -> None:
        for name in KEYS, PAGES:
            with suppress(FileNotFoundError):
                os.unlink(name.format(segment), dir_fd=self.fd)


def write(fd: int, pieces: list[Any], at: int) -> None:
    if os.pwritev(fd, pieces, at) != sum(map(len, pieces)):
        raise OSError(errno.ENOSPC, "only a part was written")
