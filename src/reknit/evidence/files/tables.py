"""A CSV export cut into its rows, each as the document that the same export holds in JSON."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Final, NamedTuple

from reknit.evidence.files import framing
from reknit.evidence.files.base import FileReader
from reknit.evidence.files.framing import FramingError, JsonDocument
from reknit.evidence.files.unread import heads_calls
from reknit.evidence.recorded_signs import parsed

_DELIMITERS: Final = ",;\t|"
_MOST_TITLE_LINES: Final = 10
_GROUPED: Final = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # a thousand or one, depending on the country
_NO_VALUE: Final = frozenset({"", "null", "NULL", "\\N", "NaN", "nan"})


class Header(NamedTuple):
    """A table's header."""

    line: int
    delimiter: str
    cells: list[str]
    columns: list[str]  # as the reader spells them


def find_header(start: str, readers: Sequence[FileReader]) -> Header | None:
    """The header among a text's first lines: one that marks a reader's table, or that has a column of calls."""
    if start.lstrip()[:1] in "{[":
        return None
    for line, text in enumerate(islice(io.StringIO(start), _MOST_TITLE_LINES), 1):
        for delimiter in filter(text.__contains__, _DELIMITERS):
            cells = [cell.strip().strip('"').strip() for cell in text.split(delimiter)]
            spelt = set(map(_letters, cells))
            for reader in readers:
                if reader.marking_columns and spelt.issuperset(map(_letters, reader.marking_columns)):
                    known = {_letters(column): column for column in reader.columns}
                    return Header(line, delimiter, cells, [known.get(_letters(one), _name(one)) for one in cells])
            if heads_calls(cells) and not any(mark in text for mark in "{}=`:"):
                return Header(line, delimiter, cells, cells)
    return None


def _letters(column: str) -> str:
    return "".join(filter(str.isalnum, column.lower()))


def _name(column: str) -> str:
    """An attribute's name, without the capitals that a spreadsheet's user gave it."""
    return column.lower() if column[:1].isupper() else column


def rows(lines: Iterator[str], header: Header) -> Iterator[JsonDocument]:
    """The rows below the header, without their empty cells. A cell that holds JSON is parsed."""
    csv.field_size_limit(framing.MAX_DOCUMENT)  # a cell may hold a whole prompt
    table = csv.reader(islice(lines, header.line, None), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width = max(place for place, column in enumerate(header.columns, 1) if column)
    counts = [place for place, column in enumerate(header.columns) if "token" in column.lower()]
    line = header.line + 1
    try:
        for row in table:
            cells = list(map(str.strip, row))
            if any(cells) and cells != header.cells:  # exports that were joined repeat the header
                if len(cells) < width or any(cells[len(header.columns) :]):
                    raise FramingError(f"line {line}", f"this row has {len(cells)} cells, and the header {width}")
                for place in counts:
                    if _GROUPED.fullmatch(cells[place]):
                        cause = f"{header.cells[place]} is {cells[place]}; write counts in plain digits"
                        raise FramingError(f"line {line}", cause)
                named = zip(header.columns, cells, strict=False)
                yield JsonDocument(line, _document(named))
            line = header.line + table.line_num + 1
    except csv.Error as error:
        raise FramingError(f"line {line}", f"this is not CSV ({error})") from None


def _document(cells: Iterable[tuple[str, str]]) -> dict[str, Any]:
    return {column: parsed(cell) if cell[0] in "{[" else cell for column, cell in cells if cell not in _NO_VALUE}
