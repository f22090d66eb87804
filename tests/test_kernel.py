"""The GPU's code without a GPU: in Triton's interpreter, and compiled for each vendor."""

import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvstore._native import ffi
from kvstore.kernels import gather, pack
from kvstore.transfer import driver
from kvstore.transfer.mover import layer_groups

from .layouts import LAYOUTS
from .support import ROOT, run

INTERPRETED = os.environ | {"TRITON_INTERPRET": "1"}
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
    result = run("tests.interpreted", cwd=ROOT, env=INTERPRETED)
    assert result.stdout.splitlines() == list(LAYOUTS), result.stderr


def test_the_gpu_tests_pass_on_a_simulated_gpu():
    result = run("pytest", "-p", "tests.simulated", "tests/test_gpu.py", cwd=ROOT, env=INTERPRETED)
    assert not result.returncode and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.fixture(params=TARGETS)
def vendor(request, monkeypatch):
    """Triton as it is on such a GPU, but that its launcher only notes what it is given."""
    gpu, language, *patterns = TARGETS[request.param]
    launches = []
    active = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: gpu,
        launcher_cls=lambda source, metadata: lambda *args: launches.append(args),
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
            load_binary=lambda *args: (None, 0xF00, 0, 0, 1024),
        ),
    )
    name = "_active" if hasattr(triton.runtime.driver, "_active") else "active"
    monkeypatch.setattr(triton.runtime.driver, name, active)

    def accesses(build, dims, alignment, load):
        """How many 16-byte loads and stores the compiled kernel has."""
        kernel = build(torch.zeros(1, 6 + 2 * dims, dtype=torch.int64), dims, alignment, load)
        text = kernel._compiled.asm[language]
        check_launches(kernel, text, launches, {gather.build: 1, pack.build: 2}.get(build, 3))
        return [len(re.findall(pattern, text)) for pattern in patterns]

    return accesses


def check_launches(kernel, text, launches, addresses):
    """That `Kernel` and csrc/submit.c pass what the binary takes, whatever the values."""
    compiled, values = kernel._compiled, [*range(16, 16 + addresses), 1, 2, 3]
    kernel(7, *values)
    triton_s, ours = launches[-2:]
    fixed = len(kernel._fixed)
    assert ours[:6] == (kernel.programs, 1, 1, 7, *triton_s[4:6]) and len(ours) == len(triton_s)
    assert ours[-fixed - len(values) - 1 :] == (
        kernel.table.data_ptr(),
        *values,
        *triton_s[-fixed:],
    )

    if "amdgcn" in text:
        described = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(\w+)", text)
        sizes = [int(size) for size, kind in described if not kind.startswith("hidden")]
        threads = re.search(r"\.max_flat_workgroup_size: +(\d+)", text)
    else:
        entry = re.search(r"\.entry \w+\((.*?)\)", text, re.S)[1]
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
        threads = re.search(r"\.reqntid (\d+)", text)
    assert sizes in [[8] * (1 + addresses) + [4] * 3 + [8] * scratch for scratch in (1, 2)]
    assert kernel.handle() == (0xF00, int(threads[1]), compiled.metadata.shared)
    assert not any(
        size for name, size in compiled.metadata._asdict().items() if "scratch_size" in name
    )
    types = [*compiled.src.signature.values()]
    assumed = {path[0] for path, attributes in compiled.src.attrs.items() if attributes}
    assert all(types[i][0] in "*c" for i in assumed), "it assumes something of a number"


@pytest.mark.parametrize("load", [True, False], ids=["load", "store"])
class TestCompiled:
    @pytest.mark.parametrize(
        ("build", "dims"), [(gather.build, 0), (gather.build, 2), (gather.build_staged, 0)]
    )
    def test_aligned_pieces_move_16_bytes_at_a_time(self, vendor, load, build, dims):
        assert min(vendor(build, dims, 16, load)) >= gather.BLOCK // gather.THREADS

    def test_the_arena_is_accessed_wide_even_for_unaligned_pieces(self, vendor, load):
        loads, stores = vendor(gather.build, 0, 1, load)
        assert (loads > stores) if load else (stores == 2)  # one for each kind of piece


def test_the_packed_load_takes_what_submit_c_passes(vendor):
    assert min(vendor(pack.build, 0, 16, True)) >= 8


# What driver.py calls through ctypes, beside the fields of `kv_runtime`.
CALLS = {
    "HostRegister": "int (*)(void *, size_t, unsigned)",
    "HostUnregister": "int (*)(void *)",
    "HostGetDevicePointer": "int (*)(void **, void *, unsigned)",
    "GetLastError": "int (*)()",
    "GetErrorString": "const char *(*)(int)",
}
SAME_ABI = """
#include <stdint.h>
#include <type_traits>
#include "submit.h"
template <class A, class B> constexpr bool alike() {
    using namespace std;
    if constexpr (is_pointer_v<A> && is_pointer_v<B>)
        return is_pointer_v<remove_pointer_t<A>> == is_pointer_v<remove_pointer_t<B>>;
    return sizeof(A) == sizeof(B) && (is_integral_v<A> || is_enum_v<A>) && is_integral_v<B>;
}
template <class> struct takes;
template <class B, class... Bs> struct takes<B (*)(Bs...)> {
    template <class A, class... As, class = std::enable_if_t<sizeof...(As) == sizeof...(Bs)>>
    static constexpr bool like(A (*)(As...)) { return alike<A, B>() && (alike<As, Bs>() && ...); }
};
"""


@pytest.mark.parametrize(
    ("prefix", "backend", "headers", "launch"),
    [
        ("cuda", "nvidia", ["cuda_runtime_api.h", "cuda.h"], "cuLaunchKernel"),
        ("hip", "amd", ["hip/hip_runtime_api.h"], "hipModuleLaunchKernel"),
    ],
    ids=["cuda", "hip"],
)
def test_the_vendors_headers_declare_what_we_assume(prefix, backend, headers, launch):
    calls = CALLS | {n: f"decltype(kv_runtime::{n})" for n, _ in ffi.typeof("kv_runtime").fields}
    named = re.findall(r'(?:_call|_function)\(\s*"(\w+)"', Path(driver.__file__).read_text())
    assert {*named} == {*CALLS}
    facts = [
        f"takes<{ours}>::like(&{launch if name == 'ModuleLaunchKernel' else prefix + name})"
        for name, ours in calls.items()
    ] + [
        f"{prefix}Success == 0",
        f"{prefix}MemcpyHostToDevice == (int)HOST_TO_DEVICE",
        f"{prefix}EventBlockingSync == BLOCKING_SYNC",
        f"{prefix}EventDisableTiming == DISABLE_TIMING",
        f"({prefix}HostRegisterPortable | {prefix}HostRegisterMapped)"
        f" == {driver.PORTABLE_AND_MAPPED}",
        f"!takes<int (*)(size_t)>::like(&{prefix}SetDevice)",  # a control
    ]
    constants = re.search(r"enum \{ HOST_TO_DEVICE.*", (ROOT / "csrc/submit.c").read_text())[0]
    lines = [f"#include <{name}>" for name in headers] + [SAME_ABI, constants]
    source = "\n".join(lines + [f"static_assert({fact});" for fact in facts])
    include = Path(triton.__file__).parent / "backends" / backend / "include"
    options = "-std=c++17", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", f"-I{include}", "-Icsrc"
    command = ["gcc", *options, "-xc++", "-"]
    result = subprocess.run(command, input=source, cwd=ROOT, capture_output=True, text=True)
    assert not result.returncode, result.stderr


def test_layer_groups_start_small_and_cover_the_range():
    assert [len(g) for g in layer_groups(range(2, 29), 2**35)] == [1, 1, 2, 4, 8, 8, 3]
    assert layer_groups(range(80), 80 * 8192) == [range(80)]
