"""`reknit incidents`"""

from typing import Annotated

import typer

from reknit.cli.common import AsJson, Limit, Url, connected, print_record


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
            typer.echo(api.incident_report(id).markdown, nl=False)
            return
        found = api.incident(id) if id else api.incidents(limit=limit)
    if as_json:
        print_record(found)
        return

    from reknit.cli.views.incidents import show_incident, show_incidents

    if isinstance(found, list):
        show_incidents(found)
    else:
        show_incident(found)
