"""python -m bench [NAME...]: each target beside its baseline, from one run."""

from importlib import import_module

import click
from rich.console import Console
from rich.table import Table

NAMES = ["gpu", "cpu", "match", "pool", "replay"]
ENGINES = ["sglang", "vllm"]  # each runs in its engine's environment


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES + ENGINES))
def main(names: tuple[str, ...]) -> None:
    """Run the named benchmarks, or all that need no engine. Exits with 1 if a target is missed."""
    missed = 0
    for name in names or NAMES:
        module = import_module(f"bench.{name}")
        table = Table("what", "measured", "result", "target", "", title=module.__doc__, box=None)
        for row in module.run():
            bounds = [(">=", row.least), ("<=", row.most)]
            target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
            verdict = "" if not target else "met" if row.met else "MISSED"
            table.add_row(row.what, row.detail, f"{row.value:.3g}", target, verdict)
            missed += not row.met
        Console(width=130).print(table if table.rows else f"{name}: skipped, no GPU", "")
    raise SystemExit(bool(missed))


main()
