"""python -m bench.peers [NAME...]"""

import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import click

from . import NAMES, environment, folder_option

LMCACHE = {"2.11": "0.5.3", "2.13": "0.5.7.post1"}  # its CUDA kernels are built for one torch


def pins(name: str, torch: str) -> list[str]:
    if name == "lmcache":
        release = LMCACHE.get(".".join(torch.split(".")[:2]), LMCACHE["2.13"])
        return [f"lmcache=={release}", "-r", str(Path(__file__).with_name("lmcache.txt"))]
    if name == "pegaflow":
        return ["pegaflow-llm-cu13==0.25.1"]
    build = "non-cuda==0.3.13.post1" if torch.endswith("+cpu") else "cuda13==0.3.14"
    return [f"mooncake-transfer-engine-{build}"]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--torch", default=version("torch"), help="The version that they will run beside.")
@folder_option
def main(names: tuple[str, ...], torch: str, folder: Path) -> None:
    """Install the named peers from PyPI, or all of them, each into its own environment."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or NAMES:
        with tempfile.TemporaryDirectory(prefix=".venv-", dir=folder) as unfinished:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            if subprocess.call([*pip, "--target", f"{unfinished}/new", *pins(name, torch)]):
                raise click.ClickException(f"pip could not install {name}")
            shutil.rmtree(place := environment(folder, name), ignore_errors=True)
            Path(unfinished, "new").rename(place)
        click.echo(f"{name} is in {place}")


main()
