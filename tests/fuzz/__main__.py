"""Fuzzing with atheris: see docs/reliability.md.

A target is a module with `SEEDS` and `target(folder)`, which returns the function to fuzz.
"""

import importlib
import io
import logging
import multiprocessing
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import click

TARGETS = "messages", "recovery", "traces"
FINDINGS = Path("build/fuzz")


def fuzz(name, folder, options):
    import atheris

    logging.disable(logging.WARNING)
    with (
        atheris.instrument_imports(include=["kvstore"], enable_loader_override=False),
        redirect_stderr(io.StringIO()),  # it names every module
    ):
        module = importlib.import_module(f"{__package__}.{name}")
    for number, seed in enumerate(module.SEEDS):
        (folder / "corpus" / str(number)).write_bytes(seed)
    atheris.Setup([name, *options], module.target(folder))
    atheris.Fuzz()


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(TARGETS))
@click.option("--seconds", default=4, show_default=True, help="For each target.")
@click.option("--seed", default=1, show_default=True)
@click.option("--input", "given", type=click.Path(exists=True), help="Run only this finding.")
def main(names, seconds, seed, given):
    """Fuzz the message handler, the recovery scan and the trace readers."""
    FINDINGS.mkdir(parents=True, exist_ok=True)
    for name in names or TARGETS:
        with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="kvstore-fuzz-") as path:
            (corpus := Path(path, "corpus")).mkdir()
            options = [f"-max_total_time={seconds}", f"-seed={seed}", "-timeout=30", "-verbosity=0"]
            options += [f"-artifact_prefix={FINDINGS}/{name}-", "-print_final_stats=1"]
            options += ["-print_funcs=0", "-max_len=1024", given or str(corpus)]
            click.echo(f"{name}:")
            process = multiprocessing.get_context("fork").Process(
                target=fuzz, args=(name, Path(path), options)
            )
            process.start()  # libFuzzer ends the process that it runs in
            process.join()
        if process.exitcode:
            sys.exit(f"{name} failed; repeat it with: python -m tests.fuzz {name} --input FILE")


main(prog_name="python -m tests.fuzz")
