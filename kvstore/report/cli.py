"""The `report` command."""

import json
from collections import Counter
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table

from .. import options
from ..replay import results
from ..text import printable
from .compare import Comparison


@click.command(cls=options.Command)
@click.argument("runs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for the page and CSV.  [default: a lone run's own, or else comparison]",
)
@options.json_option
def report(runs: tuple[Path, ...], out: Path | None, as_json: bool) -> None:
    """Rebuild a saved replay's page, or compare several with the first.

    RUNS are folders from `kvstore replay --out`, or files from `kvstore replay --json`.
    """
    from .files import write_files

    names = [path.resolve().name for path in runs]
    uses = Counter(names)
    labels = [
        name if uses[name] == 1 else str(path) for name, path in zip(names, runs, strict=True)
    ]
    both = Comparison(dict(zip(map(printable, labels), map(results.load, runs), strict=True)))
    lone = len(runs) == 1 and runs[0].is_dir()
    page = write_files(both, out or (runs[0] if lone else Path("comparison")))
    differences = both.differences()
    if as_json:
        summary = {"results": list(both.results), "answer": both.answer(), "unit": both.unit}
        details = {"gains": list(both.gains()), "differences": differences, "page": str(page)}
        click.echo(json.dumps(summary | details))
        return
    for sentence in both.answer():
        click.echo(printable(sentence))
    if differences:
        columns = (Column(name, overflow="fold") for name in ("", *both.results))
        table = Table(*columns, box=box.SIMPLE_HEAD)
        for name, values in differences.items():
            table.add_row(*(printable("not set" if v is None else v) for v in (name, *values)))
        Console(markup=False, emoji=False).print(table)
    click.echo(f"wrote {printable(page)}", err=True)
