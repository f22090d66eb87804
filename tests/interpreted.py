"""Run by test_kernel.py with TRITON_INTERPRET=1: the kernel against torch and the C loop."""

from types import SimpleNamespace

import numpy as np
import torch

from kvstore.kernels import gather
from kvstore.space import RAW
from kvstore.transfer.cpu import CpuMover
from kvstore.transfer.layout import Layout

from .layouts import LAYOUTS, Buffers

FROM, TO, PLACES = np.array([7, 0, 23, 4, 5]), np.array([2, 23, 0, 9, 8]), np.array([6, 0, 3, 4, 1])


def kernel(layout, addresses, slots, load):
    pieces, pages = torch.from_numpy(layout.table), torch.from_numpy(np.stack([addresses, slots]))
    fixed = gather.constants(layout.dims, layout.alignment, load) | {"BLOCK": 512}
    for first, last in (0, layout.rows[1]), (layout.rows[1], layout.rows[-1]):
        gather.move[(3,)](pieces, pages, len(slots), first, last, **fixed)


for name in LAYOUTS:
    source, target, expected = (Buffers(name, seed=seed) for seed in (0, 1, 1))
    layout = Layout(source.layers)
    offsets = PLACES * layout.page_bytes
    by_kernel, by_loop = (torch.zeros(8 * layout.page_bytes, dtype=torch.uint8) for _ in range(2))
    kernel(layout, by_kernel.data_ptr() + offsets, FROM, load=False)
    loop = CpuMover(layout, SimpleNamespace(address=by_loop.data_ptr()))
    loop.store(offsets, FROM, layout.layers, None, RAW)()
    assert by_loop.any() and torch.equal(by_kernel, by_loop), name
    expected.copy_slots(source, FROM, TO)
    assert target != expected, name
    kernel(Layout(target.layers), by_kernel.data_ptr() + offsets, TO, load=True)
    assert target == expected, name
    print(name)
