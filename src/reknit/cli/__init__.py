"""The `reknit` command. Each module holds one command, and imports what is slow to load only when it runs."""

import gc
import io
import sys
from typing import Annotated

import typer

from reknit.cli.commands import approvals, cures, rollouts, signoz, tokens
from reknit.cli.commands.ask import ask
from reknit.cli.commands.backtest import backtest
from reknit.cli.commands.backup import backup, restore
from reknit.cli.commands.changes import changes
from reknit.cli.commands.console import console
from reknit.cli.commands.demo import demo
from reknit.cli.commands.explain import explain
from reknit.cli.commands.gateway import exec_command, gateway
from reknit.cli.commands.incidents import incidents
from reknit.cli.commands.mcp import mcp
from reknit.cli.commands.reload import reload
from reknit.cli.commands.rewind import rewind
from reknit.cli.commands.runs import runs
from reknit.cli.commands.scan import scan
from reknit.cli.commands.serve import serve
from reknit.cli.commands.status import status
from reknit.cli.commands.suggest import suggest
from reknit.cli.root import RootCommand

app = typer.Typer(cls=RootCommand, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (
    demo,
    serve,
    gateway,
    console,
    status,
    incidents,
    changes,
    runs,
    scan,
    suggest,
    backtest,
    explain,
    ask,
    mcp,
    rewind,
    reload,
    backup,
    restore,
):
    app.command()(_command)
app.command("exec", context_settings={"allow_interspersed_args": False})(exec_command)
for _name, _group in (
    ("cures", cures),
    ("rollouts", rollouts),
    ("approvals", approvals),
    ("signoz", signoz),
    ("tokens", tokens),
):
    app.add_typer(_group.app, name=_name)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"reknit {version('reknit')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Makes AI agents in production heal themselves, and proves by measurement that it worked."""


def main() -> None:
    """Run the `reknit` command."""
    # Most of a command's time goes on imports, whose objects the collector would walk again and again, and at exit.
    gc.freeze()
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # telemetry may hold what the terminal's encoding lacks
    app(prog_name="reknit")
