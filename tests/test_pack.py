"""The packing kernel: in Triton's interpreter, on a GPU, and compiled for each vendor."""

import os
import re
import subprocess

import pytest
import torch
import triton
from triton.compiler import ASTSource

from kvstore.kernels import gather, pack

from .packed import CHECKS, Packer
from .support import ROOT, run
from .test_kernel import TARGETS


def test_the_interpreter_passes_every_check():
    result = run("tests.packed", cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert result.stdout.split() == [check.__name__ for check in CHECKS], result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
def test_a_gpu_passes(check):
    check("cuda")


@pytest.mark.parametrize("kib", [4, 6, 8, 16, 18, 32, 72])
def test_real_pieces_shrink_by_more_than_1_28(kib):
    assert kib * 1024 / Packer([(torch.empty(1, kib * 512).bfloat16(),)]).page_bytes > 1.288


def test_only_aligned_bf16_pieces_that_gain_are_packed():
    large, odd, small = (torch.empty(2, n, dtype=torch.bfloat16) for n in (2048, 2049, 64))
    packer = Packer([(odd, large), (large.half(), small, large)])
    assert packer.table[:, 2].tolist() == [0, 4112, 7280, 11376, 11504]
    assert packer.page_bytes == 11504 + 3168


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("load", [True, False], ids=["load", "store"])
def test_compiled_accesses_are_wide_and_nothing_spills(target, load, tmp_path):
    gpu, language, *wide = TARGETS[target]
    fixed = pack.constants(0, 16, load)
    types = ["*i64", "*i64", "*i32", "i32", "i32", "i32", *["constexpr"] * len(fixed)]
    source = ASTSource(pack.move, dict(zip(pack.move.arg_names, types, strict=True)), fixed)
    kernel = triton.compile(source, gpu, {"num_warps": gather.THREADS // gpu.warp_size})
    text = kernel.asm[language]
    # Four units a thread for packed pieces, and four for raw ones.
    assert all(len(re.findall(pattern, text)) >= 8 for pattern in wide)
    stores = re.findall(r"st\.global|global_store", text)
    assert len(stores) == (8 if load else 9)  # the flag is the only narrow one
    if language == "ptx":
        (tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"]
        assert " STACK:0 " in subprocess.check_output(command, text=True)
    else:
        assert re.search(r"\.vgpr_spill_count: +0\n", text)
