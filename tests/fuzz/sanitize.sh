#!/usr/bin/env bash
# Usage: sanitize.sh PYTHON. Runs the tests of the C, and the fuzzers, under ASan and UBSan.
set -euo pipefail
python=$(realpath --no-symlinks "$(command -v "$1")")
cd "$(dirname "$0")/../.."
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
mkdir -p build/fuzz "$copy/build"
ln -s "$PWD/build/fuzz" "$copy/build"
cp -r csrc kernels kvstore tests setup.py pyproject.toml README.md "$copy"
cd "$copy"

# Python's own flags have -fwrapv, which would hide signed overflow. The sanitizers' libraries are
# not linked: atheris has one with libFuzzer in it, and beside any other it sees no coverage.
CFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv -g" \
    LDFLAGS="-nodefaultlibs" CC=gcc "$python" setup.py --quiet build_ext --inplace --force
runtime=$("$python" -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so

sanitized() {  # Python frees little at exit, so leaks are left to the chaos campaign
    LD_PRELOAD=$runtime ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=32 \
        PYTHONPATH=$copy "$python" "$@"
}

control='from kvstore._native import ffi, lib; lib.kv_wait(ffi.new("int32_t[1]") + 0, -2**31)'
found=$(sanitized -c "$control" 2>&1 || true)
if [[ $found != *heap-use-after-free* ]]; then
    echo "ASan missed a read of freed memory: $found" >&2
    exit 1
fi

sanitized -m pytest --capture=sys -q --timeout 900 -m "not gpu" tests/test_pool.py tests/test_cache.py &
status=0
PYTHONMALLOC=malloc sanitized -m tests.fuzz || status=1  # so that ASan sees small messages too
wait $! && exit $status
