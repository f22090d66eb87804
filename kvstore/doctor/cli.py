"""The `doctor` command."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import msgspec

from .. import options
from ..sizes import size
from . import link
from .finding import Finding
from .machine import Machine

COLOURS = {"ok": "green", "skip": None, "warn": "yellow", "fail": "red"}
CHECKS = (
    "permissions",
    "daemon",
    "file_system",
    "memory",
    "huge_pages",
    "numa",
    "swap",
    "remove_ipc",
)
GPU_FIX = "engines need Triton, a pool on tmpfs, and a GPU that takes new processes; see nvidia-smi"


def attempt(check: Callable[[], Finding], fix: str = "see to that, and run this again") -> Finding:
    try:
        return check()
    except Exception as error:  # torch, Triton and drivers raise their own, and the rest must run
        return Finding("fail", f"could not check: {error}", fix)


def examine(machine: Machine, find_devices: Callable[[], list[str]]) -> dict[str, Finding]:
    devices: list[str] = []

    def gpu() -> Finding:
        devices.extend(find_devices())
        if not devices:
            return Finding("skip", "no torch that sees a GPU, or --no-gpu")
        return Finding("ok", f"torch sees {', '.join(devices)}")

    found = {name: attempt(getattr(machine, name)) for name in CHECKS} | {"gpu": attempt(gpu)}
    if devices and found["daemon"].status == "ok":
        check = partial(link.registration, devices[0], machine.path)
        found["registration"] = attempt(check, GPU_FIX)
    return found | {f"link {d}": attempt(partial(link.link, d), GPU_FIX) for d in devices}


@click.command(cls=options.Command)
@options.pool_option
@click.option("--size", type=size, envvar="KVSTORE_SIZE", help="Check that such a pool fits.")
@click.option(
    "--hugetlbfs",
    type=click.Path(path_type=Path),
    metavar="DIR",
    envvar="KVSTORE_HUGETLBFS",
    help="Check for a new pool whose arena is to lie there.",
)
@click.option("--no-gpu", is_flag=True, help="Leave the GPUs alone; their check takes 0.5 GiB.")
@options.json_option
def doctor(
    pool: str, size: int | None, hugetlbfs: Path | None, no_gpu: bool, as_json: bool
) -> None:
    """Check what makes this node slow or broken, and print the fixes. Exits with 1 on a failure."""
    found = examine(Machine(Path(pool), size, hugetlbfs), list if no_gpu else link.devices)
    ok = all(each.status != "fail" for each in found.values())
    if as_json:
        click.echo(msgspec.json.encode({"ok": ok, "checks": found}))
    else:
        for name, each in found.items():
            status = click.style(f"{each.status:4}", COLOURS[each.status])
            click.echo(f"{status}  {name:12}  {each.found}")
            if each.fix:
                click.echo(f"{'':20}fix: {each.fix}")
    raise SystemExit(0 if ok else 1)
