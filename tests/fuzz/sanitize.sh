#!/usr/bin/env bash
# Usage: sanitize.sh PYTHON. Runs the tests of the C, and the fuzzers, under ASan and UBSan.
set -euo pipefail
python=$(realpath --no-symlinks "$(command -v "$1")")
cd "$(dirname "$0")/../.."
copy=$(mktemp -d)
trap 'cp -r "$copy/build/fuzz" build/ 2>/dev/null || true; rm -rf "$copy"' EXIT
mkdir -p build
cp -r csrc kernels kvstore tests setup.py pyproject.toml README.md "$copy"

(
    cd "$copy"
    checks="-fsanitize=address,undefined -fno-sanitize-recover=all"
    # Python's own flags have -fwrapv, which would hide signed overflow.
    CC=gcc CFLAGS="$checks -g -fno-wrapv -fno-omit-frame-pointer" LDFLAGS=$checks \
        "$python" setup.py --quiet build_ext --inplace --force

    # ASan must come first, with the C++ library whose exceptions it wraps. Python's allocator
    # would hide small buffers from it, and Python frees little at exit.
    LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so.6)"
    export LD_PRELOAD PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$copy
    control='from kvstore._native import ffi, lib; lib.kv_wait(ffi.new("int32_t[1]") + 1, -2**31)'
    if [[ $("$python" -c "$control" 2>&1) != *heap-buffer-overflow* ]]; then
        echo "ASan missed a read past the end of a buffer" >&2
        exit 1
    fi
    "$python" -m pytest --capture=sys -q -m "not gpu" tests/test_pool.py tests/test_cache.py
    "$python" -m tests.fuzz
)
