"""A real daemon for the length of one run."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..directory import DEFAULT_POOL
from ..errors import Error


@contextmanager
def daemon(pool: str, size: int, max_pages: int | None) -> Iterator["subprocess.Popen[str]"]:
    """Runs kvstore-server, and kills it at the end."""
    command = [sys.executable, "-P", "-m", "kvstore.server", "--pool", pool, "--size", str(size)]
    command += ["--max-pages", str(max_pages)] if max_pages else []
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            assert process.stdout
            if "ready" not in process.stdout.readline():
                cause = process.communicate()[1].strip().removeprefix("Error: ")
                raise Error(f"kvstore-server did not start: {cause}")
            yield process
        finally:
            process.kill()


@contextmanager
def temporary_pool(size: int, max_pages: int | None = None) -> Iterator[str]:
    """The path of a served pool, which is removed at the end."""
    with tempfile.TemporaryDirectory(
        prefix="kvstore-run-", dir=Path(DEFAULT_POOL).parent
    ) as folder:
        pool = f"{folder}/pool"
        with daemon(pool, size, max_pages):
            yield pool
