"""A CSV export cut into its rows, each as the document that the same export holds in JSON."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Final, NamedTuple

from reknit.evidence.files import framing
from reknit.evidence.files.framing import FramingError, JsonDocument
from reknit.evidence.files.unread import heads_calls
from reknit.evidence.recorded_signs import parsed

_DELIMITERS: Final = ",;\t|"
_MOST_TITLE_LINES: Final = 10
_NO_VALUE: Final = frozenset({"", "null", "NULL", "\\N", "NaN", "nan"})


class Header(NamedTuple):
    """A table's header."""

    line: int
    delimiter: str
    columns: list[str]


def find_header(start: str, known: Iterable[frozenset[str]]) -> Header | None:
    """The header among a text's first lines: one that has all of a known set of columns, or a column of calls."""
    sets = list(known)
    if start.lstrip()[:1] in "{[":
        return None
    for line, text in enumerate(islice(io.StringIO(start), _MOST_TITLE_LINES), 1):
        for delimiter in _DELIMITERS:
            columns = [cell.strip().strip('"').strip() for cell in text.split(delimiter)]
            is_plain = not any(mark in text for mark in "{}=`:")
            if any(one.issubset(columns) for one in sets) or (is_plain and heads_calls(columns)):
                return Header(line, delimiter, columns)
    return None


def rows(lines: Iterator[str], header: Header) -> Iterator[JsonDocument]:
    """The rows below the header, without their empty cells. A cell that holds JSON is parsed."""
    csv.field_size_limit(framing.MAX_DOCUMENT)  # a cell may hold a whole prompt
    table = csv.reader(islice(lines, header.line, None), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width = max(place for place, column in enumerate(header.columns, 1) if column)
    line = header.line + 1
    try:
        for row in table:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells != header.columns:  # exports that were joined repeat the header
                if len(cells) < width or any(cells[len(header.columns) :]):
                    raise FramingError(f"line {line}", f"this row has {len(cells)} cells, and the header {width}")
                named = zip(header.columns, cells, strict=False)
                yield JsonDocument(line, {column: _value(cell) for column, cell in named if cell not in _NO_VALUE})
            line = header.line + table.line_num + 1
    except csv.Error as error:
        raise FramingError(f"line {line}", f"this is not CSV ({error})") from None


def _value(cell: str) -> Any:
    return parsed(cell) if cell[0] in "{[" else cell
