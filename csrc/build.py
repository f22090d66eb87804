"""The cffi module kvstore._native. cffi releases the GIL around every call."""

from pathlib import Path

from cffi import FFI

HEADERS = ["csrc/history.h", "csrc/index.h", "csrc/copy.h", "csrc/submit.h"]
declarations = "".join(Path(header).read_text() for header in HEADERS)

ffi = FFI()
ffi.cdef(declarations)
ffi.set_source(
    "kvstore._native",
    "#include <stddef.h>\n#include <stdint.h>\n" + declarations,
    sources=sorted(map(str, Path("csrc").glob("*.c"))),
    depends=[*HEADERS, "csrc/internal.h"],
    libraries=["m"],
    extra_compile_args=["-O3", "-std=gnu11"],
)
