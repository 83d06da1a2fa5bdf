"""`reknit incidents`"""

from typing import Annotated

import typer

from reknit.cli.common import AsJson, Limit, Url, connected, print_json, segment


def incidents(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Show this incident in full.")] = None,
    limit: Limit = 100,
    url: Url = None,
    as_json: AsJson = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print one incident's report as Markdown.")] = False,
) -> None:
    """List incidents, or show what happened in one and what was measured."""
    if markdown and (as_json or not id):
        raise typer.BadParameter("give one incident's ID, and no --json.", param_hint="--markdown")
    with connected(url) as api:
        if markdown and id:
            typer.echo(api.get(f"/api/v1/incidents/{segment(id)}/report")["markdown"], nl=False)
            return
        found = api.get(f"/api/v1/incidents/{segment(id)}") if id else api.get("/api/v1/incidents", limit=limit)
    if as_json:
        print_json(found)
        return

    from reknit.cli.views.incidents import show_incident, show_incidents

    (show_incident if id else show_incidents)(found)
