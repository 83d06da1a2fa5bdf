"""`reknit reload`"""

import typer

from reknit.cli.common import AsJson, Url, connected, plain, print_record


def reload(url: Url = None, as_json: AsJson = False) -> None:
    """Have the running supervisor read its configuration and its certificate again."""
    with connected(url) as api:
        done = api.reload()
    if as_json:
        print_record(done)
        return
    typer.echo(plain(f"Now in force: {', '.join(done.changed)}." if done.changed else "No key took a new value."))
    if done.need_restart:
        typer.echo(plain(f"Not in force until a restart: {', '.join(done.need_restart)}."))
    for warning in done.warnings:
        typer.echo(plain(f"Warning: {warning}"))
    if done.certificate:
        typer.echo("The certificate was read again.")
    if done.replicas:
        typer.echo("Any other replica reads its own file within seconds; `reknit status` warns if it differs.")
