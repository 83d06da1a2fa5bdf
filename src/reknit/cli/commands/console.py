"""`reknit console`"""

from typing import Annotated

import typer

from reknit.cli.common import Url, connected, plain
from reknit.common.time import format_duration


def console(
    viewer: Annotated[bool, typer.Option("--viewer", help="A link for someone who may only look.")] = False,
    url: Url = None,
) -> None:
    """Print a link that signs one browser in to the console."""
    with connected(url) as api:
        link = api.sign_in_link(as_viewer=viewer)
        typer.echo(plain(api.url + link.path))
    typer.echo(plain(f"It signs in one {link.role}, once, within {format_duration(link.seconds)}."), err=True)
