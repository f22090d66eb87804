"""The kernel without a GPU: in Triton's interpreter, and compiled for each vendor."""

import os
import re

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvstore.kernels import gather
from kvstore.transfer.mover import layer_groups

from .layouts import LAYOUTS
from .support import ROOT, run

TARGETS = {
    "sm_90": (
        GPUTarget("cuda", 90, 32),
        "ptx",
        r"ld\.global\S*\.v4\.b32",
        r"st\.global\S*\.v4\.b32",
    ),
    **{
        arch: (GPUTarget("hip", arch, 64), "amdgcn", "global_load_dwordx4", "global_store_dwordx4")
        for arch in ("gfx942", "gfx950")
    },
}


def test_the_interpreter_moves_every_layout_as_the_c_loop_does():
    result = run("tests.interpreted", cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert result.stdout.splitlines() == list(LAYOUTS), result.stderr


def accesses(target, dims, alignment, load):
    """How many 16-byte loads and stores the compiled kernel has."""
    gpu, language, *patterns = TARGETS[target]
    fixed = gather.constants(dims, alignment, load)
    signature = {"pieces": "*i64", "pages": "*i64", "n": "i32", "first": "i32", "last": "i32"}
    source = ASTSource(gather.move, signature | dict.fromkeys(fixed, "constexpr"), fixed)
    kernel = triton.compile(source, gpu, {"num_warps": gather.THREADS // gpu.warp_size})
    return [len(re.findall(pattern, kernel.asm[language])) for pattern in patterns]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("load", [True, False], ids=["load", "store"])
class TestCompiled:
    @pytest.mark.parametrize("dims", [0, 2])
    def test_aligned_pieces_move_16_bytes_at_a_time(self, target, load, dims):
        assert min(accesses(target, dims, 16, load)) >= gather.BLOCK // gather.THREADS

    def test_the_arena_is_accessed_wide_even_for_unaligned_pieces(self, target, load):
        loads, stores = accesses(target, 0, 1, load)
        assert (loads > stores) if load else (stores == 2)  # one for each kind of piece


def test_layer_groups_start_small_and_cover_the_range():
    assert [len(g) for g in layer_groups(range(2, 29), 2**35)] == [1, 1, 2, 4, 8, 8, 3]
    assert layer_groups(range(80), 80 * 8192) == [range(80)]
