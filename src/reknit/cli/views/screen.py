"""Reports for people. Whatever is passed in is shown as text, never read as markup or as escape codes."""

import time
from collections.abc import Iterable, Sequence
from functools import cache

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from reknit.cli.common import plain
from reknit.common.figures import percent
from reknit.common.time import format_duration

NOTHING = "-"
_NEW_LINE = Segment.line()


def text(value: object, style: str = "") -> Text:
    """A value as styled text that cannot drive the terminal."""
    if isinstance(value, Text):
        return value
    return Text(NOTHING if value is None else plain(value), style)


class Screen:
    """Standard output, as lines, headings and tables that fit the terminal."""

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)
        if not self._console.is_terminal:
            self._console.width = 10_000  # a pipe gets each row on one line

    def line(self, *parts: object) -> None:
        """Print the parts on one line."""
        self._console.print(Text.assemble(*map(text, parts)), soft_wrap=True)

    def lines(self, rows: Iterable[Iterable[tuple[str, str]]]) -> None:
        """Print lines, each of parts with their styles. Over thousands it is many times quicker than `line`."""
        style = cache(lambda name: self._console.get_style(name) if name else None)
        segments: list[Segment] = []
        for row in rows:
            segments += [Segment(plain(words), style(name)) for words, name in row if words]
            segments.append(_NEW_LINE)
        self._console.print(Segments(segments), crop=False)

    def heading(self, title: str) -> None:
        """Print a title after an empty line."""
        self.line()
        self.line(text(title, "bold"))

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """One line a row. A header that starts with > aligns its column right.

        One that ends with ? is left out if the terminal is too narrow, the last such first.
        """
        heads = [text(header.strip(">?"), "dim") for header in headers]
        cells = [[self._cell(value) for value in row] for row in (heads, *rows)]
        widths = {index: max(length for _, length in column) for index, column in enumerate(zip(*cells, strict=True))}
        for index in reversed(range(len(headers))):
            if headers[index].endswith("?") and sum(widths.values()) + 2 * len(widths) - 2 > self._console.width:
                del widths[index]
        segments = []  # rather than Text, which takes several times as long over a thousand rows
        for row in cells:
            gap = 0  # written only before a cell that has something, so that no line ends in spaces
            for index, width in widths.items():
                parts, length = row[index]
                before = width - length if headers[index].startswith(">") else 0
                if length:
                    segments += [Segment(" " * (gap + before)), *parts]
                    gap = -before - length
                gap += width + 2
            segments.append(_NEW_LINE)
        self._console.print(Segments(segments), crop=False)

    def _cell(self, value: object) -> tuple[list[Segment], int]:
        if not isinstance(value, Text):
            words = NOTHING if value is None else plain(value)
            return [Segment(words)], cell_len(words)
        style = self._console.get_style(value.style or "none")
        return [*Segment.apply_style(value.render(self._console), style)], value.cell_len

    def notes(self, rows: Iterable[Sequence[object]]) -> None:
        """Labels, and then text that wraps beside them."""
        grid = Table.grid(padding=(0, 2))
        for *labels, note in rows:
            if not grid.columns:
                for _ in labels:
                    grid.add_column(no_wrap=True, style="dim")
                grid.add_column(overflow="fold")
            grid.add_row(*map(text, labels), text(note))
        self._console.print(grid)


def short(words: str, width: int) -> str:
    """Text cut to a width, with an ellipsis."""
    return words if len(words) <= width else words[: width - 1] + "…"


def ago(at: float | None) -> str | None:
    """How long ago a time was. One from a clock that is well ahead is shown as such."""
    if at is None:
        return None
    seconds = time.time() - at
    return f"{format_duration(-seconds)} ahead" if seconds < -60 else f"{format_duration(seconds)} ago"


def time_left(until: float) -> str:
    """How long it is until a time."""
    return format_duration(until - time.time())


def clock(at: float) -> str:
    """A time of day, in this machine's zone."""
    return time.strftime("%H:%M:%S", time.localtime(at))


def moment(at: float) -> str:
    """A date and a time, in this machine's zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def share(value: float | None) -> str | None:
    """A share as a table's cell, which is empty if the share is unknown."""
    return None if value is None else percent(value)
