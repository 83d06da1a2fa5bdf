"""`reknit changes`"""

from typing import Annotated

import typer

from reknit.cli.common import AsJson, Limit, Url, connected, print_record


def changes(
    service: Annotated[str | None, typer.Option(metavar="NAME", help="List only this service's.")] = None,
    limit: Limit = 100,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List what changed in each service: releases, prompts, tools, settings and models."""
    with connected(url) as api:
        found = api.changes(limit=limit, service=service)
    if as_json:
        print_record(found)
        return

    from reknit.cli.views.changes import show_changes

    show_changes(found)
