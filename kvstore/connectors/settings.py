"""A connector's settings, and reaching the pool that they name."""

import logging
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import msgspec

from ..client import TIMEOUT_S, Client
from ..directory import Directory, default_pool
from ..errors import BadInput, Error, Unavailable
from ..locks import DAEMON, Locks

if TYPE_CHECKING:
    from ..transfer.split import Exchange

log = logging.getLogger("kvstore")

START_S = 600  # taking a terabyte of memory takes minutes
Text = Annotated[str, msgspec.Meta(min_length=1)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pool: Text = msgspec.field(default_factory=default_pool)
    size: Text | int | None = None  # start a daemon of this size if none runs
    timeout: Annotated[float, msgspec.Meta(gt=0, le=3600)] = TIMEOUT_S
    weights: Text | None = None  # a name for weights whose files cannot be read
    split: bool | Annotated[int, msgspec.Meta(gt=1)] = False  # a number is the least bytes to split
    dma: bool = False
    pack: bool = False
    prefill_tokens_per_s: Annotated[float, msgspec.Meta(gt=0)] = 10_000

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Self:
        try:
            return msgspec.convert(given or {}, cls)
        except msgspec.ValidationError as error:
            known = ", ".join(cls.__struct_fields__)
            raise BadInput(f"wrong kvstore setting: {error}; the settings are {known}") from None

    def exchange(self, ranks: int, device: Any) -> "Exchange | None":
        """Every rank calls it at one point. `ranks` neighbouring ones hold the same pages."""
        if not self.split or ranks == 1:
            return None
        from ..transfer.split import LEAST_BYTES, Exchange

        return Exchange(ranks, device, LEAST_BYTES if self.split is True else self.split)

    def connect(self) -> Client:
        try:
            return Client(self.pool, self.timeout)
        except Unavailable:
            if self.size is None:
                raise
        pool = str(Path(self.pool).absolute())
        options = ["--detach", "--pool", pool, "--size", str(self.size)]
        started = subprocess.run(
            [sys.executable, "-m", "kvstore.server", *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            cwd=Path(__file__).parents[2],  # where -m finds this same kvstore
        )
        if not started.returncode:
            log.info("%s", started.stdout.strip())
        deadline = time.monotonic() + START_S
        while _has_daemon(pool):  # ours, or another rank's, which may still be taking its memory
            try:
                return Client(self.pool, self.timeout)
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.1)
        raise Error(f"kvstore-server did not start: {started.stderr.rpartition('Error: ')[2]}")


def _has_daemon(pool: str) -> bool:
    with suppress(Error):
        return Locks.of(Directory(pool)).held(DAEMON)
    return False
