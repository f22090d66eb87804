"""Replays as a page and as CSV."""

from pathlib import Path

from ..replay.results import Result
from .compare import Comparison


def write(result: Result, folder: Path) -> Path:
    """Write report.html, runs.csv and requests.csv. Returns the page."""
    from .files import write_files

    return write_files(Comparison({folder.resolve().name: result}), folder)
