"""Other KV stores. Each has an adapter here, and an environment of its own.

An environment is a folder of packages that goes first on the path of the peer's processes. It has
no torch, so every contender runs on the same one.
"""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

NAMES = ["mooncake", "lmcache", "pegaflow"]
HOST = "127.0.0.1"  # ports are fixed, as each peer runs in a network namespace of its own
POLL_S = 50e-6
SLACK = 2**28  # beyond kvstore's capacity, for a peer's alignment and watermarks

folder_option = click.option(
    "--peers",
    "folder",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=Path(__file__).parents[2],
    envvar="BENCH_PEERS",
    show_envvar=True,
    show_default="the checkout",
    help="The folder with each peer's .venv-NAME.",
)


def environment(folder: Path, name: str) -> Path:
    return folder / f".venv-{name}"


@contextmanager
def server(port: int, *command: object, env: dict[str, str] | None = None) -> Iterator[None]:
    """Runs a command, and returns once it listens."""
    with subprocess.Popen([*map(str, command)], env=env) as process:
        try:
            while _closed(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} ended with status {process.returncode}")
                time.sleep(0.1)
            yield
        finally:
            process.kill()


def _closed(port: int) -> bool:
    with socket.socket() as probe:
        return bool(probe.connect_ex((HOST, port)))
