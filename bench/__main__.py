"""python -m bench [NAME [OPTIONS]]...

A benchmark is a file here with a docstring and a `run` that yields `Row`s. Click options on `run`
become the command's.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from kvstore import Error

from .report import Result

HOME = Path(__file__).parent
ENGINES = ["sglang", "vllm"]  # each runs in its engine's environment, which has no plotly


def benchmarks() -> dict[str, str]:
    """Names and summaries. Reads the files, since some can be imported only beside an engine."""
    trees = {path.stem: ast.parse(path.read_text()) for path in sorted(HOME.glob("*.py"))}
    return {
        name: ast.get_docstring(tree).splitlines()[0]
        for name, tree in trees.items()
        if any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in tree.body)
    }


class Benchmarks(click.Group):
    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if not (title := benchmarks().get(name)):
            return None
        module = import_module(f"bench.{name}")

        def measure(**options: Any) -> Result:
            try:
                result = Result(name, title, [*module.run(**options)])
            except Error as error:
                raise click.ClickException(str(error)) from error
            result.show()
            result.save(ctx.params["out"])
            return result

        options = getattr(module.run, "__click_params__", [])[::-1]
        return click.Command(name, callback=measure, params=options, help=module.__doc__)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Benchmarks"):
            formatter.write_dl(benchmarks().items())


@click.group(
    cls=Benchmarks, chain=True, invoke_without_command=True, context_settings={"show_default": True}
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/bench",
    help="The folder for NAME.json and NAME.html.",
)
@click.option("--plot/--no-plot", default=True, help="Write NAME.html, which needs plotly.")
def main(out: Path, plot: bool) -> None:
    """Run the named benchmarks, or all that need no engine. Exits with 1 if a target is missed."""
    out.mkdir(parents=True, exist_ok=True)


@main.result_callback()
@click.pass_context
def finish(ctx: click.Context, results: list[Result], out: Path, plot: bool) -> None:
    results = results or [
        ctx.invoke(main.get_command(ctx, name)) for name in benchmarks() if name not in ENGINES
    ]
    for result in results:  # last, so that a missing plotly costs no figure
        if plot and result.name not in ENGINES:
            result.plot(out)
    ctx.exit(not all(row.met for result in results for row in result.rows))


if __name__ == "__main__":
    main()
