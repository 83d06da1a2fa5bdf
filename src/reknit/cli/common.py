"""The options and the ways of ending that commands share."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from reknit.client.api import Api

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else.")]
Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="The supervisor.", show_default="REKNIT_URL, or http://127.0.0.1:7318"),
]
DataDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where the SQLite database is kept.", show_default="~/.reknit/data")
]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="A PostgreSQL database to use instead.", show_default="REKNIT_DATABASE_URL"),
]
Limit = Annotated[int, typer.Option(min=1, metavar="N", help="How many to list, newest first.")]


def plain(text: object) -> str:
    """Text from telemetry with its control characters escaped, so that it cannot drive the terminal."""
    words = str(text)
    if words.isprintable():
        return words
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in words)


def fail(message: object) -> NoReturn:
    """End the command with a message on standard error, and the status 1."""
    typer.echo("\n".join(map(plain, str(message).split("\n"))), err=True)
    raise typer.Exit(1)


def print_json(document: object) -> None:
    """Print a JSON document, indented."""
    import msgspec

    typer.echo(msgspec.json.format(json.dumps(document), indent=2))  # json itself indents slowly


def print_record(record: object) -> None:
    """Print a record, or a list of them, as the API's JSON."""
    from reknit.client.codec import to_json

    print_json(to_json(record))


@contextmanager
def connected(url: str | None) -> Iterator["Api"]:
    """The supervisor's API. An error from it ends the command with its message."""
    from reknit.client.api import Api, ApiError

    try:
        with closing(Api(url)) as api:
            yield api
    except ApiError as error:
        fail(error)
