"""A real daemon for the length of one run."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..directory import DEFAULT_POOL, Directory
from ..errors import Error
from ..pool import files
from ..server.cli import main


@contextmanager
def daemon(
    pool: str, size: int, max_pages: int | None, *options: str
) -> Iterator["subprocess.Popen[str]"]:
    """Runs kvstore-server, out of Ctrl-C's reach, and kills it at the end."""
    command = [sys.executable, "-m", __name__, "--pool", pool, "--size", str(size), *options]
    command += ["--max-pages", str(max_pages)] if max_pages else []
    pipe, home = subprocess.PIPE, Path(__file__).parents[2]  # where -m finds this same kvstore
    env = {name: value for name, value in os.environ.items() if not name.startswith("KVSTORE_")}
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, cwd=home, env=env, process_group=0
    ) as process:
        try:
            assert process.stdout and process.stderr
            if "ready" not in process.stdout.readline():
                cause = process.stderr.read().rpartition("Error: ")[2].strip()
                raise Error(f"the scaled-down pool did not start; lower --pool-size ({cause})")
            yield process
        finally:
            process.kill()


@contextmanager
def temporary_pool(size: int, max_pages: int | None = None, *options: str) -> Iterator[str]:
    """The path of a served pool, which is removed at the end."""
    folder = tempfile.TemporaryDirectory(prefix="kvstore-run-", dir=Path(DEFAULT_POOL).parent)
    with folder as pool, daemon(pool, size, max_pages, *options):
        yield pool


def _die_with_parent(pool: str) -> None:
    """Standard input ends if the parent is killed before it can clean up."""
    try:
        os.read(0, 1)
        files.remove(Directory(pool))
        Path(pool).rmdir()
    finally:
        os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, args=[sys.argv[2]], daemon=True).start()
    main()
