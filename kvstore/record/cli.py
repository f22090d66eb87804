"""The `record` command."""

import asyncio
import resource
import sys
import tempfile
from pathlib import Path

import click

from .. import options
from ..errors import BadInput


@click.command(cls=options.Command, context_settings={"show_default": True})
@click.argument("upstream", metavar="URL")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="traces",
    help="The folder for the traces.",
)
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8400, help="0 takes a free one.")
def record(upstream: str, out: Path, host: str, port: int) -> None:
    """Record your own agents' traffic as traces.

    This is a proxy for the OpenAI- or Anthropic-style endpoint at URL. Give your agents its
    address as their base URL. It writes times, token counts and block ids, and no text.
    """
    from yarl import URL

    from .proxy import serve
    from .recorder import Recorder

    try:
        url = URL(upstream)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise BadInput("URL must be an http:// or https:// address, such as http://localhost:8000")
    if url.user or url.password or url.query_string:
        raise BadInput("URL may hold no credentials or query: the client sends its own")
    try:
        out.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise BadInput(f"cannot write to {out}: {error.strerror}; give another --out") from None
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold prompts and keys
    sys.setswitchinterval(0.0005)  # how long the recording thread can hold up a stream

    def ready(address: URL) -> None:
        click.echo(f"ready: use {address} in place of {url}. Traces go to {out}. Ctrl-C stops.")

    recorder = Recorder(out)
    try:
        asyncio.run(serve(url, host, port, recorder, ready))
    finally:
        recorder.close()
    done = recorder.sessions
    click.echo(
        f"requests recorded: {done.calls:,}, not recorded: {recorder.skipped:,}, "
        f"sessions: {done.files:,}",
        err=True,
    )
