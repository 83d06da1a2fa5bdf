"""What the reader of one kind of file implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from reknit.protocol.records import Log, Span

Json = dict[str, Any]
Records = Iterable[Span | Log]


class Place(NamedTuple):
    """Where a document was found."""

    path: Path
    line: int
    outer: Json  # the object that it was wrapped in, if any

    @property
    def file_name(self) -> str:
        """The file's name without its suffixes."""
        return self.path.name.partition(".")[0]


class FileReader(ABC):
    """Turns one program's documents into spans. One instance sees all the files, so it can tell what they repeat.

    What it cannot read raises ValueError or msgspec's ValidationError, and the caller adds the place.
    """

    name: ClassVar[str]  # for --format
    columns: ClassVar[tuple[str, ...]] = ()  # that it reads in CSV
    marking_columns: ClassVar[tuple[str, ...]] = ()  # together they mark its CSV's header
    is_general: ClassVar[bool] = False  # it would also claim documents that a more particular reader understands
    has_other_documents: ClassVar[bool] = False  # its files also hold bookkeeping, which may be passed over
    has_other_text: ClassVar[bool] = False  # its files also hold whatever the program printed

    def __init__(self, note: Callable[[str], None]) -> None:
        self.note = note

    @abstractmethod
    def claims(self, document: Json) -> bool:
        """Whether the document bears this program's signs."""

    def accepts(self, document: Json) -> bool:
        """Whether it can read the document, once the user has named this format."""
        return self.claims(document)

    @abstractmethod
    def read(self, document: Json, place: Place) -> Records:
        """The records that are complete with this document."""

    def end_list(self) -> Records:
        """The records that were held until the end of a list of documents, or of a file."""
        return ()

    def end(self) -> Records:
        """The records that were held until all files were read."""
        return ()
