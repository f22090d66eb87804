"""Gather and scatter with bf16 pieces packed losslessly. docs/packing.md describes the format.

A thread holds four units of a block, as tensors of [blocks, lanes, words]. It works on both values
of a 32-bit word at once: `PAIR` repeats a 16-bit constant in both halves. Every `tl.gather` is
[blocks, lanes] on both sides: wider ones are slow, and Triton 3.6 cannot compile unequal ones.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import ArrayLike, NDArray

from . import gather
from .gather import _in_slot

SPAN = tl.constexpr(512)  # raw bytes that become 128 in each of the three planes
BLOCK = tl.constexpr(4096)  # raw bytes that share a tail
TAIL = tl.constexpr(96)  # 32 floors and 32 escapes; a block of at most half the size has 16 escapes
LANES = tl.constexpr(64)  # threads on a block
PACKED = tl.constexpr(2)  # in the table's column of alignments
PAIR = tl.constexpr(0x10001)
PROGRAMS = 10  # with a block for every 64 threads, 495 KiB are in flight


def plan(table: NDArray[np.int64], bf16: ArrayLike) -> tuple[NDArray[np.int64], int]:
    """A layout's table as it is for packed pages, and the size of such a page."""
    table, size = table.copy(), table[:, 3]
    spans, halves, blocks = (-(-size // n) for n in (SPAN.value, BLOCK.value // 2, BLOCK.value))
    packed = 3 * 128 * spans + 32 * blocks + 32 * halves
    packs = np.asarray(bf16, bool) & (table[:, 4] != 0) & (packed < size)
    room = np.where(packs, packed, -(-size // 16) * 16)
    table[:, 2], table[packs, 4] = room.cumsum() - room, PACKED.value
    return table, int(room.sum())


@triton.jit
def _units(address: tl.tensor) -> tl.tensor:
    words = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), [16, 16])
    return words[:, :, None] + tl.arange(0, 4)[None, None, :]


@triton.jit
def _byte(lane: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Where in its block a lane's unit lies. Eight lanes cover a group of 64 values at a time."""
    return lane // 8 * SPAN + unit * 128 + lane % 8 * 16


@triton.jit
def _room(size: tl.tensor) -> tl.tensor:
    """The bytes of a block's tail."""
    return tl.where(size > BLOCK // 2, TAIL, tl.where(size > 0, TAIL - 32, 0))


@triton.jit
def _encode(words: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One unit a lane: its codes, its group's floor, and bit 15 of each value that escapes."""
    exponents = words & 0x7F80 * PAIR
    top = tl.max(tl.maximum(exponents, exponents << 16), 2) >> 23
    top = tl.max(tl.reshape(top, (top.shape[0], 8, 8)), 2, keep_dims=True)
    top = tl.reshape(tl.broadcast_to(top, (top.shape[0], 8, 8)), (top.shape[0], LANES))
    floor = tl.maximum(top, 15) - 15
    above = exponents + ((255 - floor) * (0x80 * PAIR))[:, :, None]  # carries into bit 15
    fits = above >> 15 & PAIR
    codes = (words ^ exponents) | ((above + 0x80 * PAIR) & fits * 0x780)
    return codes, floor, (exponents + 0x7F80 * PAIR) >> 15 & (fits ^ PAIR)


@triton.jit
def _decode(codes: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """An escape comes out with exponent 0."""
    fits = ((codes & 0x780 * PAIR) + 0x780 * PAIR) >> 11 & PAIR
    return (codes & 0x87FF * PAIR) + fits * (floor << 7)[:, :, None]


@triton.jit
def _store(
    piece: tl.tensor,
    slot: tl.tensor,
    start: tl.tensor,  # of the block in its piece
    size: tl.tensor,  # of the piece from there on; 0 past the last page
    body: tl.tensor,
    plane: tl.tensor,
    tail: tl.tensor,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """Returns true in some lane of each block that overflowed."""
    lane, word = tl.arange(0, LANES)[None, :], tl.arange(0, 4)[None, None, :]
    raw = ()  # type: Any
    for unit in tl.static_range(4):
        byte = _byte(lane, unit)
        at = _units(slot + _in_slot(piece, start + byte, DIMS))
        raw += (tl.load(at, mask=(byte < size)[:, :, None], other=0),)
    fourth, floors, escapes = _encode(raw[3])
    floors, escapes = floors << 24, escapes << 12
    fourth = fourth & 0x7FF * PAIR | fourth >> 4 & 0x800 * PAIR
    for unit in tl.static_range(3):
        codes, floor, escaped = _encode(raw[unit])
        codes |= (fourth >> 4 * unit & 15 * PAIR) << 11
        tl.store(_units(body + unit * plane), codes, mask=(lane // 8 * SPAN < size)[:, :, None])
        floors |= floor << 8 * unit
        escapes |= escaped << 4 * unit

    # Each round lists one escape of every block, so no two threads ever want the same entry.
    left = tl.sum(escapes << word.to(tl.uint32), 2)  # a bit for each of a lane's 32 values
    listed, count = tl.full(left.shape, BLOCK, tl.int32), 0
    found = _first(left, lane)
    while (tl.min(found) < BLOCK) & (count <= 32):
        listed = tl.where(lane == count, found, listed)
        left = tl.where(lane == found // 32, left & (left - 1), left)
        found, count = _first(left, lane), count + 1
    used, unit = listed < BLOCK, listed // 4 % 4
    byte = _byte(listed // 32, unit) + listed % 4 * 4 + listed // 16 % 2 * 2
    at = (slot + _in_slot(piece, start + byte, DIMS)).to(tl.pointer_type(tl.uint16))
    exponent = tl.load(at, mask=used, other=0).to(tl.int32) >> 7 & 255
    floor = tl.gather(floors, listed // 32 % LANES, 1).to(tl.int32) >> 8 * unit & 255
    depth = tl.where(used, floor + 1 - exponent, 0)
    entries = tl.where(used, byte << 4 | depth & 31, 0)

    lanes = tl.broadcast_to(lane, left.shape)
    pair = 2 * (lanes - 8) & LANES - 1
    words = (tl.gather(entries, pair, 1) | tl.gather(entries, pair + 1, 1) << 16).to(tl.uint32)
    words = tl.where(lane < 8, tl.gather(floors, lanes % 8 * 8, 1), words)  # a word a lane
    words = tl.reshape(tl.broadcast_to(words[:, None, :], (size.shape[0], 4, LANES)), fourth.shape)
    tl.store(_units(tail), words, mask=(lane * 16 < _room(size))[:, :, None])
    return used & ((32 + 2 * lane >= _room(size)) | (depth > 31))


@triton.jit
def _first(bits: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """The number of each block's lowest set bit, or BLOCK."""
    lowest = (bits & (0 - bits)).to(tl.float32).to(tl.int32, bitcast=True)
    return tl.min(tl.where(bits != 0, lane * 32 + (lowest >> 23) - 127, BLOCK), 1, keep_dims=True)


@triton.jit
def _load(
    piece: tl.tensor,
    slot: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    body: tl.tensor,
    plane: tl.tensor,
    tail: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    lane = tl.arange(0, LANES)[None, :]
    words = tl.load(_units(tail), mask=(lane * 16 < _room(size))[:, :, None], other=0)
    codes = ()  # type: Any
    for unit in tl.static_range(3):
        codes += (tl.load(_units(body + unit * plane), mask=(lane // 8 * SPAN < size)[:, :, None]),)
    fourth = codes[0] >> 11 & 0xF * PAIR | codes[1] >> 7 & 0xF0 * PAIR
    codes += (fourth | codes[2] >> 3 & 0x700 * PAIR | codes[2] << 1 & 0x8000 * PAIR,)
    words = tl.sum(tl.reshape(words, (size.shape[0], 4, LANES)), 1)  # a word a lane
    lanes = tl.broadcast_to(lane, (size.shape[0], LANES))
    floors = tl.gather(words, lanes // 8, 1)
    entry = tl.gather(words, 8 + lanes // 2, 1).to(tl.int32) >> lane % 2 * 16 & 0xFFFF
    for unit in tl.static_range(4):
        byte = _byte(lane, unit)
        at = _units(slot + _in_slot(piece, start + byte, DIMS))
        tl.store(at, _decode(codes[unit], floors >> 8 * unit & 255), mask=(byte < size)[:, :, None])

    # A lane an escape: once the values are in the slot, it sets one's exponent there.
    byte, depth = entry >> 5 << 1, entry & 31
    floor = tl.gather(words, byte // SPAN, 1).to(tl.int32) >> byte // 128 % 4 * 8 & 255
    at = (slot + _in_slot(piece, start + (byte & -4), DIMS)).to(tl.pointer_type(tl.int32))
    tl.debug_barrier()
    exponent = (floor + 1 - depth) << 7 + byte % 4 * 8
    tl.atomic_or(at, exponent, mask=(lane < 32) & (depth > 0) & (byte < size), sem="relaxed")


@triton.jit(do_not_specialize=["n", "first", "last"])
def move(
    pieces: tl.tensor,  # the table of `plan`
    pages: tl.tensor,
    overflow: tl.tensor,  # [n]: a store sets 1 for each page that it could not pack exactly
    n: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    DIMS: tl.constexpr,
    WORD: tl.constexpr,
    RAW: tl.constexpr,  # units of a raw piece that a program has in flight
    BLOCKS: tl.constexpr,  # and blocks of a packed one
    LOAD: tl.constexpr,
) -> None:
    for row in range(first, last):
        piece = pieces + row * (6 + 2 * DIMS)
        if tl.load(piece + 4) != PACKED:
            gather.move(pieces, pages, n, row, row + 1, DIMS, WORD, RAW, LOAD)
        else:
            base, slot_stride, in_page = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
            size = tl.load(piece + 3).to(tl.int32)
            blocks, plane = tl.cdiv(size, BLOCK), tl.cdiv(size, SPAN) * 128
            turn = ((tl.program_id(0) + row) % tl.num_programs(0)).to(tl.int64)
            step = tl.num_programs(0).to(tl.int64) * BLOCKS
            for at in range(turn * BLOCKS, n.to(tl.int64) * blocks, step):
                i = (at % blocks).to(tl.int32) + tl.arange(0, BLOCKS)[:, None]
                page, block = (at // blocks).to(tl.int32) + i // blocks, i % blocks
                live, start = page < n, block * BLOCK
                host = tl.load(pages + page, mask=live, other=0) + in_page
                host += tl.arange(0, LANES)[None, :] * 16
                slot = base + tl.load(pages + n + page, mask=live, other=0) * slot_stride
                rest = tl.where(live, size - start, 0)
                body, tail = host + block * 16 * LANES, host + (3 * plane + block * TAIL)
                if LOAD:
                    _load(piece, slot, start, rest, body, plane, tail, DIMS)
                else:
                    failed = _store(piece, slot, start, rest, body, plane, tail, DIMS)
                    tl.store(tl.broadcast_to(overflow + page, failed.shape), 1, mask=failed)


def constants(dims: int, alignment: int, load: bool) -> dict[str, Any]:
    word = gather.constants(dims, alignment, load)["WORD"]
    raw, blocks = gather.THREADS * (4 if word == 16 else 1), gather.THREADS // LANES.value
    return {"DIMS": dims, "WORD": word, "RAW": raw, "BLOCKS": blocks, "LOAD": load}


def build(pieces: torch.Tensor, dims: int, alignment: int, load: bool) -> gather.Kernel:
    """A store's `overflow` must be zeroed. A load does not use it."""
    fixed = constants(dims, alignment, load)
    return gather.Kernel(move, PROGRAMS, fixed, pieces, pieces, pieces.view(torch.int32))
