"""Where each byte of a page lies in the engine's buffers.

A piece is one slot of one tensor. A page holds its pieces layer by layer, each on a 16-byte
boundary and in the order that its bytes have in memory, less any gaps.
"""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from math import gcd, prod
from operator import index
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..errors import BadInput

Layers = Sequence[Any] | Mapping[Any, Any]  # of tensors or arrays, or tuples of them
UNIT = 16  # the widest access


class Piece(NamedTuple):
    address: int
    slots: int
    slot_stride: int
    run: int  # bytes that lie together
    dims: list[tuple[int, int]]  # size and stride of the runs' own dimensions, innermost first
    device: str
    identity: tuple[str, list[int], list[int]]  # dtype, shape, and the dimensions in memory order

    @property
    def bytes(self) -> int:
        return self.run * prod(size for size, _ in self.dims)

    @property
    def alignment(self) -> int:
        return gcd(UNIT, self.address, self.slot_stride, self.run, *(s for _, s in self.dims))


class Layout:
    """`table` has a row for each piece, which both the kernel and the C loop read:

    address, slot stride, offset in the page, bytes, whether all is 16-byte aligned, run,
    and then (size, stride) pairs. Layer i has rows `rows[i]` to `rows[i + 1]`, and begins
    at `starts[i]` in a page.
    """

    def __init__(self, layers: Layers, shard: object = None) -> None:
        named = layers.items() if isinstance(layers, Mapping) else enumerate(layers)
        self._buffers = {  # holding them keeps their addresses valid
            name: tuple(layer) if isinstance(layer, tuple | list) else (layer,)
            for name, layer in named
        }
        by_layer = {
            name: [piece for buffer in buffers if (piece := _piece(buffer, name)).bytes]
            for name, buffers in self._buffers.items()
        }
        pieces = [piece for layer in by_layer.values() for piece in layer]
        if not pieces:
            raise BadInput(
                "layers hold no bytes: give a tensor, or a tuple of them, for each layer"
            )
        self.device, *others = sorted({piece.device for piece in pieces})
        if others or self.device.split(":")[0] not in ("cpu", "cuda"):
            raise BadInput(f"layers must be on one CPU or GPU, not on {[self.device, *others]}")
        self.layers = range(len(by_layer))
        self.slots = min(piece.slots for piece in pieces)
        self.rows: list[int] = np.cumsum([0, *map(len, by_layer.values())]).tolist()
        *offsets, self.page_bytes = np.cumsum(
            [0, *(-(-p.bytes // UNIT) * UNIT for p in pieces)]
        ).tolist()
        self.starts: list[int] = np.append(offsets, self.page_bytes)[self.rows].tolist()
        self.bf16 = [piece.identity[0] == "bfloat16" for piece in pieces]
        self.dims = max(len(piece.dims) for piece in pieces)
        self.alignment = min(piece.alignment for piece in pieces)
        self.table = np.array(
            [
                [p.address, p.slot_stride, offset, p.bytes, p.alignment == UNIT, p.run]
                + [n for dim in p.dims + [(1, 0)] * (self.dims - len(p.dims)) for n in dim]
                for p, offset in zip(pieces, offsets, strict=True)
            ],
            np.int64,
        )
        identity = [(str(name), [p.identity for p in layer]) for name, layer in by_layer.items()]
        try:
            text = msgspec.json.encode([shard, identity], order="sorted", enc_hook=index)
        except TypeError:
            raise BadInput(f"shard must be a number, text or a tuple of them: {shard!r}") from None
        self.digest = sha256(text).hexdigest()

    def bytes_in(self, layers: range) -> int:
        return self.starts[layers.stop] - self.starts[layers.start]


def _piece(buffer: Any, layer: object) -> Piece:
    if isinstance(buffer, np.ndarray) and buffer.flags.writeable and not buffer.dtype.hasobject:
        address, strides, device = buffer.ctypes.data, list(buffer.strides), "cpu"
    elif hasattr(buffer, "data_ptr"):
        strides = [stride * buffer.itemsize for stride in buffer.stride()]
        address, device = buffer.data_ptr(), str(buffer.device)
    else:
        raise BadInput(
            f"layer {layer} holds a {type(buffer).__name__}, not a writable tensor or array"
        )
    shape = list(buffer.shape)
    if not shape or not shape[0]:
        raise BadInput(f"layer {layer} has shape {tuple(shape)}; dimension 0 must be the slots")
    order = sorted((d for d, n in enumerate(shape) if n > 1), key=lambda d: abs(strides[d]))
    reach = buffer.itemsize
    for d in order if all(shape) else ():
        if abs(strides[d]) < reach:
            raise BadInput(f"layer {layer} overlaps itself (strides {strides} in bytes); copy it")
        reach += abs(strides[d]) * (shape[d] - 1)
    order = [d for d in order if d]
    dims = [(buffer.itemsize if all(shape) else 0, 1)]
    for d in order:
        size, stride = dims[-1]
        if strides[d] == size * stride:
            dims[-1] = size * shape[d], stride
        else:
            dims.append((shape[d], strides[d]))
    identity = str(buffer.dtype).removeprefix("torch."), shape[1:], order
    return Piece(address, shape[0], strides[0], dims[0][0], dims[1:], device, identity)
