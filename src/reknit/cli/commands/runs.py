"""`reknit runs`"""

from typing import Annotated

import typer

from reknit.cli.common import AsJson, Limit, Url, connected, fail, print_record


def runs(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Show this run, or this trace's, in full.")] = None,
    limit: Limit = 100,
    service: Annotated[str | None, typer.Option(metavar="NAME", help="List only this service's.")] = None,
    audit: Annotated[
        bool, typer.Option("--audit", help="Compare this machine's checkpoints of the run with its spans.")
    ] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List runs with their calls, tokens and cost, or show one with its spans and logs."""
    if audit:
        from reknit.cli.audit import audit_run

        if not id:
            fail("Say which run to audit: reknit runs ID --audit")
        audit_run(id, url, as_json)
        return
    with connected(url) as api:
        found = api.run(id) if id else api.runs(limit=limit, service=service)
    if as_json:
        print_record(found)
        return

    from reknit.cli.views.runs import show_run, show_runs

    if isinstance(found, list):
        show_runs(found)
    else:
        show_run(found)
