"""The packing kernel's checks. test_pack.py runs them on a GPU, and with TRITON_INTERPRET=1."""

from hashlib import sha256, shake_128

import torch

from kvstore.kernels import pack
from kvstore.transfer.layout import Layout

from .layouts import LAYOUTS, Buffers


class Packer:
    """Moves `layers`, a list of tuples of tensors, to and from packed pages in host memory."""

    def __init__(self, layers, programs=1, blocks=None):
        self.layout, self._programs, self._blocks = Layout(layers), programs, blocks
        self.table, self.page_bytes = pack.plan(self.layout.table, self.layout.bf16)

    def store(self, slots, layers=None):
        """The pages, and which of them overflowed."""
        arena = torch.full((len(slots), self.page_bytes + 16), 0xA5, dtype=torch.uint8)
        arena = arena if self.layout.device == "cpu" else arena.pin_memory()
        overflow = self._move(arena, slots, layers, load=False)
        assert (arena[:, -16:] == 0xA5).all()
        return arena[:, :-16], overflow

    def load(self, pages, slots, layers=None):
        assert not self._move(pages, slots, layers, load=True).any()

    def _move(self, arena, slots, layers, load):
        layout, n, device = self.layout, len(slots), self.layout.device
        layers = layers or layout.layers
        rows = layout.rows[layers.start], layout.rows[layers.stop]
        pages = torch.tensor([[page.data_ptr() for page in arena], list(slots)], device=device)
        table = torch.from_numpy(self.table).to(device)
        overflow = torch.zeros(n, dtype=torch.int32, device=device)
        if device == "cpu":  # the interpreter's time goes by the step, so by default take one
            needed = n * -(-int(self.table[:, 3].max()) // 4096)
            blocks = self._blocks or min(1 << (needed - 1).bit_length(), 1024)
            fixed = pack.constants(layout.dims, layout.alignment, load) | {"BLOCKS": blocks}
            pack.move[(self._programs,)](table, pages, overflow, n, *rows, **fixed)
        else:
            launch = pack.build(table, layout.dims, layout.alignment, load)
            stream = torch.cuda.current_stream().cuda_stream
            launch(stream, pages.data_ptr(), overflow.data_ptr(), n, *rows)
        return overflow.cpu().bool()


def round_trip(layers):
    """Store and load every slot. Returns the pages and the flags; unflagged pages must be exact."""
    copies = [tuple(torch.full_like(t, -3) for t in layer) for layer in layers]
    slots = range(len(layers[0][0]))
    pages, overflow = Packer(layers).store(slots)
    Packer(copies).load(pages, slots)
    for layer, copy in zip(layers, copies, strict=True):
        for ours, theirs in zip(layer, copy, strict=True):
            assert torch.equal(*(t.cpu().view(torch.int16)[~overflow] for t in (ours, theirs)))
    return pages, overflow


def one_piece(bits, device):
    return [(bits.to(torch.int16).view(torch.bfloat16).to(device),)]


def noise(*shape):
    """Random 16-bit numbers that no library's version can change."""
    data = bytearray(shake_128(b"pack").digest(2 * torch.Size(shape).numel()))
    return torch.frombuffer(data, dtype=torch.uint16).int().view(shape)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def every_bit_pattern_is_exact(device):
    bits = torch.arange(2**16).view(32, 2048)
    assert not round_trip(one_piece(bits, device))[1].any()


def every_exponent_is_exact_or_flagged_under_every_largest_one(device):
    tops = torch.tensor([1, 14, 15, 16, 17, 46, 47, 127, 254, 255])
    top, exponent = torch.cartesian_prod(tops, torch.arange(256)).T
    top, exponent = top[exponent <= top], exponent[exponent <= top]
    bits = noise(len(top), 256) & 0x807F
    places = torch.arange(256) == torch.arange(len(top))[:, None] * 37 % 256
    bits |= torch.where(places, exponent[:, None], top[:, None]) << 7
    _, overflow = round_trip(one_piece(bits, device))
    assert torch.equal(overflow, (exponent > 0) & (top - exponent > 45))


def a_page_is_flagged_just_when_a_block_has_too_many_escapes(device):
    random, pages, expected = torch.Generator().manual_seed(0), [], []
    for start, size, room in (0, 2048, 32), (2048, 1024, 16):
        anywhere = torch.randperm(size, generator=random)
        one_thread = (torch.arange(8)[:, None] * 64 + torch.arange(8)).flatten()
        for places in anywhere, one_thread, size - 1 - torch.arange(63):
            for count in 1, room, room + 1, 63:
                exponents, at = torch.full((3072,), 127), start + places[:count]
                exponents[at] = torch.randint(82, 113, (count,), generator=random)
                pages.append(exponents)
                expected.append(count > room)
    bits = torch.stack(pages) << 7 | noise(len(pages), 3072) & 0x807F
    assert round_trip(one_piece(bits, device))[1].tolist() == expected


def random_bits_are_flagged_and_spare_their_neighbours(device):
    bits = normal(6, 2560).bfloat16().view(torch.int16).int()
    bits[1::2] = noise(3, 2560)
    assert round_trip(one_piece(bits, device))[1].tolist() == [False, True] * 3


def zeros_outliers_and_mixed_scales_pack(device):
    pages = normal(8, 16, 576)
    pages[0] = 0
    pages[1, 5:] = -0.0
    pages[2] = pages[2].relu()
    pages[3, :, 7::64] += 100  # an outlier channel in every head
    pages[4, :, :512] *= 2**-20  # latent and rope parts
    pages[5].view(-1, 2, 64)[:, 1] *= 2**20  # K and V in turn
    pages[6, 0] *= 2**-12  # an attention sink
    pages[7] *= 2**-126  # mostly denormal
    assert not round_trip([(pages.bfloat16().to(device),)])[1].any()


def every_layout_moves_a_range_of_layers_at_a_time(device):
    origin, to = [7, 0, 23], [2, 23, 0]
    for name in LAYOUTS:
        source, target, expected = (Buffers(name, device, seed) for seed in (0, 1, 1))
        for tensor in (t for layer in source.layers for t in layer if t.dtype == torch.bfloat16):
            values = normal(*tensor.shape)
            tensor.copy_(values.where(values.abs() > 0.004, 2.0**-20))  # a few escapes
        packer = Packer(source.layers)
        layers = packer.layout.layers[-2:] if name == "uneven layers" else packer.layout.layers[-1:]
        pages, overflow = packer.store(origin, layers)
        start = packer.table[packer.layout.rows[layers.start], 2]
        assert not overflow.any() and (pages[:, :start] == 0xA5).all(), name
        expected.copy_slots(source, origin, to, slice(layers.start, None))
        assert target != expected, name
        Packer(target.layers).load(pages, to, layers)
        assert target == expected, name


def programs_share_the_blocks_of_packed_and_raw_pieces(device):
    source = [(normal(3, 4360).bfloat16().to(device), normal(3, 5000).half().to(device))]
    target = [tuple(map(torch.zeros_like, source[0]))]
    pages, overflow = Packer(source, programs=2, blocks=4).store(range(3))
    Packer(target, programs=3, blocks=2).load(pages, range(3))
    assert not overflow.any() and all(map(torch.equal, source[0], target[0]))


def the_format_is_the_one_that_pools_hold(device):
    bits = torch.full((1, 256), 0x3F80)  # 1.0: floor 112, code 15
    bits[0, [1, 3, 192]] = torch.tensor([0x8000, 0x3605, 0xBF2A])  # -0, an escape, a fourth group
    page = round_trip(one_piece(bits, device))[0][0].clone()
    planes, floors, entries = page[:384].view(torch.uint16), page[384:416], page[416:]
    assert planes.view(3, 64)[:, :4].tolist() == [
        [0x5780, 0x8000, 0x0780, 0x0005],
        [0x1780, 0x4780, 0x4780, 0x4780],
        [0x7F80, 0x3F80, 0x3F80, 0x3F80],
    ]
    assert floors.tolist() == [112] * 4 + [0] * 28
    assert entries.view(torch.uint16).tolist() == [3 << 5 | 5] + [0] * 15
    bits = noise(2, 3000)
    bits = bits & 0x83FF | torch.where(bits < 300, 100, 120) << 7
    pages, overflow = round_trip(one_piece(bits, device))
    assert not overflow.any()
    assert sha256(pages.numpy().tobytes()).hexdigest()[:16] == "55a17bfa76495d2c"


CHECKS = [
    every_bit_pattern_is_exact,
    every_exponent_is_exact_or_flagged_under_every_largest_one,
    a_page_is_flagged_just_when_a_block_has_too_many_escapes,
    random_bits_are_flagged_and_spare_their_neighbours,
    zeros_outliers_and_mixed_scales_pack,
    every_layout_moves_a_range_of_layers_at_a_time,
    programs_share_the_blocks_of_packed_and_raw_pieces,
    the_format_is_the_one_that_pools_hold,
]

if __name__ == "__main__":
    for check in CHECKS:
        check("cpu")
        print(check.__name__)
