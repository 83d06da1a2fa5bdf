"""Reports for people. Whatever is passed in is shown as text, never read as markup or as escape codes."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from rich.console import Console
from rich.table import Table
from rich.text import Text

from reknit.cli.common import plain
from reknit.core.time import spoken

NOTHING = "-"


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(NOTHING if value is None else plain(value), style)


class Screen:
    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)
        if not self._console.is_terminal:
            self._console.width = 10_000  # a pipe gets each row on one line

    def line(self, *parts: object) -> None:
        self._console.print(Text.assemble(*map(text, parts)), soft_wrap=True)

    def heading(self, title: str) -> None:
        self.line()
        self.line(text(title, "bold"))

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """A header that starts with > aligns its column right, and one that ends with ~ gives way when it is narrow."""
        shown = any(header.strip(">~") for header in headers)
        table = Table(box=None, pad_edge=False, header_style="dim", show_header=shown)
        for header in headers:
            justify = "right" if header.startswith(">") else "left"
            table.add_column(header.strip(">~"), justify=justify, no_wrap=not header.endswith("~"), overflow="fold")  # type: ignore[arg-type]
        for row in rows:
            table.add_row(*map(text, row))
        self._console.print(table)


def seconds_since(time: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(time)).total_seconds()


def ago(time: str | None) -> str | None:
    return time and f"{spoken(max(0.0, seconds_since(time)))} ago"


def clock(time: str) -> str:
    return datetime.fromisoformat(time).astimezone().strftime("%H:%M:%S")


def moment(time: str) -> str:
    return datetime.fromisoformat(time).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def elapsed(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s" if seconds < 120 else spoken(seconds)


def dollars(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    return f"${usd:,.2f}" if usd >= 1 or not usd else f"${usd:.4f}" if usd >= 0.001 else f"${usd:.6f}"


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"
