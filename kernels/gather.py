"""Gather and scatter between the registered arena and per-layer buffers, for CUDA and HIP.

This folder has no __init__.py, so from the checkout's root it never hides the `kernels` package
that SGLang and transformers import.
"""

from typing import Any

import torch
import triton
import triton.language as tl

if __package__ != "kvstore.kernels":
    raise ImportError("import this module as kvstore.kernels.gather")

THREADS = 1024  # the most in one program, on both vendors
BLOCK = 8192  # 16-byte units that a program has in flight
# Just enough to fill the link: more would take multiprocessors from the model.
LOAD_PROGRAMS, STORE_PROGRAMS = 4, 6
NARROW_PROGRAMS = 32  # unaligned pieces keep fewer bytes in flight
STAGED_PROGRAMS = 32  # for copies within the GPU, which are over soon


@triton.jit
def _in_slot(piece: tl.tensor, byte: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    """How far from the start of its slot a byte of a piece lies."""
    at = byte.to(tl.int64)
    if DIMS > 0:
        run = tl.load(piece + 5).to(tl.int32)
        at, rest = (byte % run).to(tl.int64), byte // run
        for d in tl.static_range(DIMS):
            size = tl.load(piece + 6 + 2 * d).to(tl.int32)
            at += (rest % size).to(tl.int64) * tl.load(piece + 7 + 2 * d)
            rest = rest // size
    return at


@triton.jit
def _move_piece(
    piece: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    pitch: tl.tensor,  # unless None, `pages` is the first page's address and this the step
    n: tl.tensor,
    turn: tl.tensor,
    DIMS: tl.constexpr,
    WORD: tl.constexpr,
    BLOCK: tl.constexpr,
    LOAD: tl.constexpr,
) -> None:
    # The programs walk the flattened (page, unit) space, so small pieces fill a block as well as
    # large ones. The arena's side is always whole aligned units, which is what the link needs.
    kind: tl.constexpr = tl.int8 if WORD == 1 else tl.int16 if WORD == 2 else tl.int32
    width: tl.constexpr = 4 if WORD == 16 else WORD
    lane = tl.arange(0, 16 // width)[None, :]
    base, slot_stride, in_page = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
    size = tl.load(piece + 3).to(tl.int32)
    units = (size + 15) // 16
    step = tl.num_programs(0).to(tl.int64) * BLOCK
    for start in range(turn.to(tl.int64) * BLOCK, n.to(tl.int64) * units, step):
        i = (start % units).to(tl.uint32) + tl.arange(0, BLOCK).to(tl.uint32)
        page = (start // units).to(tl.int32) + (i // units.to(tl.uint32)).to(tl.int32)
        byte = (i % units.to(tl.uint32)).to(tl.int32) * 16
        live = page < n
        if pitch is None:
            host = tl.load(pages + page, mask=live, other=0) + in_page + byte
        else:
            host = pages + page * pitch + in_page + byte
        host_at = tl.multiple_of(host.to(tl.pointer_type(kind)), 16)[:, None] + lane
        slot = base + tl.load(slots + page, mask=live, other=0) * slot_stride
        if WORD == 16:
            device = slot + _in_slot(piece, byte, DIMS)
            device_at = tl.multiple_of(device.to(tl.pointer_type(kind)), 16)[:, None] + lane
            inside = live[:, None]
        else:
            word = byte[:, None] + lane * width
            device_at = (slot[:, None] + _in_slot(piece, word, DIMS)).to(tl.pointer_type(kind))
            inside = live[:, None] & (word < size)
        if LOAD:
            tl.store(device_at, tl.load(host_at, mask=live[:, None]), mask=inside)
        else:
            tl.store(host_at, tl.load(device_at, mask=inside, other=0), mask=live[:, None])


@triton.jit
def _move_rows(
    pieces: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    pitch: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    DIMS: tl.constexpr,
    WORD: tl.constexpr,
    BLOCK: tl.constexpr,
    LOAD: tl.constexpr,
) -> None:
    for row in range(first, last):
        piece = pieces + row * (6 + 2 * DIMS)
        turn = (tl.program_id(0) + row) % tl.num_programs(0)  # short pieces go to each in turn
        if WORD == 16:  # noqa: SIM114 (decided when compiled, so the narrow path is left out)
            _move_piece(piece, pages, slots, pitch, n, turn, DIMS, 16, BLOCK, LOAD)
        elif tl.load(piece + 4) != 0:
            _move_piece(piece, pages, slots, pitch, n, turn, DIMS, 16, BLOCK, LOAD)
        else:
            _move_piece(piece, pages, slots, pitch, n, turn, DIMS, WORD, BLOCK, LOAD)


@triton.jit(do_not_specialize=["n", "first", "last"])
def move(
    pieces: tl.tensor,  # the table of kvstore/transfer/layout.py
    pages: tl.tensor,  # [2, n]: each page's address, and its slot
    n: tl.tensor,
    first: tl.tensor,  # the rows of the table to copy
    last: tl.tensor,
    DIMS: tl.constexpr,  # (size, stride) pairs in a row
    WORD: tl.constexpr,  # bytes in one access to the least aligned piece
    BLOCK: tl.constexpr,
    LOAD: tl.constexpr,
) -> None:
    _move_rows(pieces, pages, pages + n, None, n, first, last, DIMS, WORD, BLOCK, LOAD)


@triton.jit(do_not_specialize=["slots", "base", "pitch", "n", "first", "last"])
def staged(
    pieces: tl.tensor,
    slots: tl.tensor,  # the address of n int64
    base: tl.tensor,  # page i is at base + i * pitch
    pitch: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    DIMS: tl.constexpr,
    WORD: tl.constexpr,
    BLOCK: tl.constexpr,
    LOAD: tl.constexpr,
) -> None:
    slots, pitch = slots.to(tl.int64).to(tl.pointer_type(tl.int64)), pitch.to(tl.int64)
    _move_rows(pieces, base, slots, pitch, n, first, last, DIMS, WORD, BLOCK, LOAD)


def constants(dims: int, alignment: int, load: bool) -> dict[str, Any]:
    word = 16 if alignment == 16 else min(alignment, 4)
    return {"DIMS": dims, "WORD": word, "BLOCK": BLOCK if word == 16 else THREADS, "LOAD": load}


class Kernel:
    """Compiled now, by a launch that moves nothing. Calls launch that binary directly, so it can
    never compile again. They take a stream, and its arguments from after the table to `last`."""

    def __init__(
        self, function: Any, programs: int, fixed: dict[str, Any], table: torch.Tensor, *like: Any
    ) -> None:
        """like: values with the types of the arguments between the table and `n`."""
        self.table, self.programs = table, programs if fixed["WORD"] == 16 else NARROW_PROGRAMS
        warps = THREADS // triton.runtime.driver.active.get_current_target().warp_size
        grid = self.programs, 1, 1
        self._compiled = function[grid](table, *like, 0, 0, 0, **fixed, num_warps=warps)
        self._run, self._address = self._compiled[grid], table.data_ptr()
        self._fixed = tuple(fixed.values())

    def __call__(self, stream: int, *arguments: int) -> None:
        self._run(self._address, *arguments, *self._fixed, stream=stream)

    def handle(self) -> tuple[int, int, int]:
        """What the GPU's runtime needs to launch it: the function, threads and shared memory."""
        return self._compiled.function, THREADS, self._compiled.metadata.shared


def build(pieces: torch.Tensor, dims: int, alignment: int, load: bool) -> Kernel:
    programs = LOAD_PROGRAMS if load else STORE_PROGRAMS
    return Kernel(move, programs, constants(dims, alignment, load), pieces, pieces)


def build_staged(pieces: torch.Tensor, dims: int, alignment: int, load: bool) -> Kernel:
    return Kernel(staged, STAGED_PROGRAMS, constants(dims, alignment, load), pieces, *[2**40] * 3)
