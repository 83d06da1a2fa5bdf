"""`reknit status`"""

from typing import Annotated

import typer

from reknit.cli.common import AsJson, Url, connected, print_record


def status(
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 unless it is ready.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show whether telemetry is arriving, what to fix if not, and which agents are connected."""
    with connected(url) as api:
        report = api.status()
    if as_json:
        print_record(report)
    else:
        from reknit.cli.views.status import show_status

        show_status(report, api.url)
    if check and not report.ready:
        raise typer.Exit(1)
