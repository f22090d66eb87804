"""Slow copies, so that whatever does not wait for one reads the wrong bytes."""

import time

import torch

from kvstore.connectors.engines import around
from kvstore.transfer import cpu
from kvstore.transfer.cpu import CpuMover

seconds = 0.0
cpu.QUICK_BYTES = 2**19  # or the tiny models' loads would all end before their calls return


@around(CpuMover, "_copy")
def _(copy, *args):
    time.sleep(seconds)
    copy(*args)


if torch.cuda.is_available():
    from kvstore.transfer.gpu import GpuMover

    @around(GpuMover, "_copy")
    def _(copy, mover, parts, stream, *args):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(int(seconds * 2e9))
        return copy(mover, parts, stream, *args)
