"""Gather and scatter between the registered arena and per-layer buffers, for CUDA and HIP.

This folder has no __init__.py, so from the checkout's root it never hides the `kernels` package
that SGLang and transformers import.
"""

from collections.abc import Callable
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

Launch = Callable[[int, int, int, int, int], None]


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
        host = tl.load(pages + page, mask=live, other=0) + in_page + byte
        host_at = tl.multiple_of(host.to(tl.pointer_type(kind)), 16)[:, None] + lane
        slot = base + tl.load(pages + n + page, mask=live, other=0) * slot_stride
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
    for row in range(first, last):
        piece = pieces + row * (6 + 2 * DIMS)
        turn = (tl.program_id(0) + row) % tl.num_programs(0)  # short pieces go to each in turn
        if WORD == 16:  # noqa: SIM114 (decided when compiled, so the narrow path is left out)
            _move_piece(piece, pages, n, turn, DIMS, 16, BLOCK, LOAD)
        elif tl.load(piece + 4) != 0:
            _move_piece(piece, pages, n, turn, DIMS, 16, BLOCK, LOAD)
        else:
            _move_piece(piece, pages, n, turn, DIMS, WORD, BLOCK, LOAD)


def constants(dims: int, alignment: int, load: bool) -> dict[str, Any]:
    word = 16 if alignment == 16 else min(alignment, 4)
    return {"DIMS": dims, "WORD": word, "BLOCK": BLOCK if word == 16 else THREADS, "LOAD": load}


def build(pieces: torch.Tensor, dims: int, alignment: int, load: bool) -> Launch:
    """Compile now. The result launches that binary directly, so it can never compile again."""
    fixed = constants(dims, alignment, load)
    programs = LOAD_PROGRAMS if load else STORE_PROGRAMS
    grid = (programs if fixed["WORD"] == 16 else NARROW_PROGRAMS, 1, 1)
    warps = THREADS // triton.runtime.driver.active.get_current_target().warp_size
    run = move[grid](pieces, pieces, 0, 0, 0, **fixed, num_warps=warps)[grid]
    table, rest = pieces.data_ptr(), tuple(fixed.values())

    def launch(pages: int, n: int, first: int, last: int, stream: int) -> None:
        run(table, pages, n, first, last, *rest, stream=stream)

    return launch
