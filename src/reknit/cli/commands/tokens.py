"""`reknit tokens`"""

import time
from typing import Annotated

import typer

from reknit.cli.common import fail, plain
from reknit.common.time import format_duration
from reknit.protocol.roles import Role

app = typer.Typer(no_args_is_help=True, help="Replace the supervisor's tokens.")

_LONGEST = 365 * 86400


@app.command()
def rotate(
    role: Annotated[Role, typer.Argument(metavar="ROLE", help="agent, webhook, viewer or operator.")],
    overlap: Annotated[
        str, typer.Option(metavar="TIME", help="For how long earlier tokens still work; 0 revokes them now.")
    ] = "24h",
) -> None:
    """Make a new token. Run it on the supervisor's machine; nothing needs a restart."""
    from reknit.config import tokens, units

    try:
        seconds = 0.0 if overlap.strip() == "0" else units.seconds(overlap)
    except ValueError as error:
        fail(f"--overlap: {error}.")
    if seconds > _LONGEST:
        fail("--overlap: at most 365d.")
    try:
        path = tokens.rotate(role, seconds, time.time())
    except tokens.TokenError as error:
        fail(error)
    typer.echo(plain(f"The new {role} token is in {path}, and whatever reads that file now uses it."))
    typer.echo(
        f"Earlier ones work for at most {format_duration(seconds)} more: give the new one to whatever holds a copy."
        if seconds
        else "Earlier ones are revoked on every supervisor that reads that file."
    )
    if role == "webhook":
        typer.echo("With SigNoz, run `reknit signoz apply` to give it the new one.")
