"""Buffers in the shapes that engines use, and in some that only could be."""

import torch

SLOTS = 24


class Buffers:
    """`layers` are views of `storage`, so a test sees writes that land outside them too."""

    def __init__(self, name, device="cpu", seed=0):
        self.storage, self._device = [], device
        self._random = torch.Generator().manual_seed(seed)
        layers = LAYOUTS[name](self._new)
        self.layers = [layer if isinstance(layer, tuple) else (layer,) for layer in layers]

    def _new(self, *shape, dtype=torch.bfloat16):
        size = torch.Size(shape).numel() * dtype.itemsize
        data = torch.randint(1, 256, (size,), dtype=torch.uint8, generator=self._random)
        self.storage.append(data.to(self._device))
        return self.storage[-1].view(dtype).view(shape)

    def copy_slots(self, source, source_slots, slots, layers=slice(None)):
        """What a load should do, done by torch."""
        for ours, theirs in zip(self.layers[layers], source.layers[layers], strict=True):
            for to, tensor in zip(ours, theirs, strict=True):
                bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[to.itemsize]
                to.view(bits)[slots] = tensor.view(bits)[source_slots]

    def __eq__(self, other):
        return all(map(torch.equal, self.storage, other.storage))


S, fp8, u8 = SLOTS, torch.float8_e4m3fn, torch.uint8
LAYOUTS = {
    "gqa": lambda new: [(new(S, 16, 1, 128), new(S, 16, 1, 128)) for _ in range(3)],
    "mla": lambda new: [new(S, 16, 576) for _ in range(3)],
    "dsa": lambda new: [(new(S, 16, 656, dtype=fp8), new(S, 16 * 132, dtype=u8)) for _ in range(2)],
    "uneven layers": lambda new: [
        new(S, 1728, dtype=u8),
        (),
        (new(S, 40), new(S, 0)),
        new(S, 4096),
    ],
    "odd sizes": lambda new: [new(S, 1031, dtype=u8), (new(S, 64), new(S, 5)), new(S, dtype=fp8)],
    "even sizes": lambda new: [new(S, 7), new(S, 3, 11)],
    "scales": lambda new: [(new(S, 2048, dtype=fp8), new(S, 33, dtype=torch.float32))],
    "odd address": lambda new: [new(S * 2048 + 3, dtype=u8)[3:].view(S, 2048)],
    "layers inside a block": lambda new: new(S, 3, 4, 64).unbind(1),
    "k and v interleaved": lambda new: [new(S, 16, 2, 64).unbind(2) for _ in range(2)],
    "heads outermost": lambda new: [new(3, S, 16, 64).transpose(0, 1) for _ in range(2)],
    "permuted": lambda new: [new(S, 4, 16, 32).permute(0, 2, 1, 3)],
    "gaps in three dimensions": lambda new: [new(S * 2, 3, 5, 4, 24)[::2, :2, 1:4, ::2, 8:]],
    "slot innermost": lambda new: [new(5, 9, S, dtype=torch.float64).permute(2, 0, 1)],
}
