"""A progress bar on standard error, for long work in a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

_LONG_RECORDS: Final = 20_000  # which take about a second
_LONG_BYTES: Final = 2_000_000  # on disk, which take about a quarter of a second


@contextmanager
def progress_bar(title: str, *, in_bytes: bool = False) -> Iterator[Callable[[int, int], None]]:
    """A function to tell how many records or bytes are done, and of how many. Short work shows no bar."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    sizes = [DownloadColumn()] if in_bytes else []
    bar = Progress(title, BarColumn(), *sizes, TimeRemainingColumn(), console=Console(stderr=True), transient=True)
    task = bar.add_task("")
    on_terminal = sys.stderr.isatty()

    def advance(done: int, total: int) -> None:
        if on_terminal and total >= (_LONG_BYTES if in_bytes else _LONG_RECORDS):
            bar.update(task, completed=done, total=total)
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
