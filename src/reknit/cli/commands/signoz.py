"""`reknit signoz`"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from reknit.cli.common import AsJson, fail, plain, print_json

if TYPE_CHECKING:
    from reknit.config.model import Config

app = typer.Typer(no_args_is_help=True, help="Put Reknit's alert rules and dashboards into SigNoz.")

ConfigFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The configuration.", show_default="reknit.yaml, if present")
]
_DONE = {"create": "created", "update": "updated", "delete": "deleted", "keep": "unchanged"}


@app.command()
def apply(
    config: ConfigFile = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="SigNoz.", show_default="signoz.url, or SIGNOZ_URL")
    ] = None,
    supervisor_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where SigNoz reaches Reknit.", show_default="signoz.supervisor_url"),
    ] = None,
    only: Annotated[Literal["channel", "rule", "dashboard"] | None, typer.Option(help="One kind alone.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Create or update the channel, the alert rules and the dashboards. The key comes from SIGNOZ_API_KEY."""
    from reknit.config.signoz import SigNoz
    from reknit.evidence.signoz.client import Client
    from reknit.provision.apply import KINDS, make, plan
    from reknit.provision.rules import channel

    with _configured(config) as whole:
        settings = whole.signoz or SigNoz()
        kinds = [only] if only else KINDS
        reached_at = _address("--supervisor-url", supervisor_url) or settings.supervisor_url
        wanted = None
        if reached_at and "channel" in kinds:
            wanted = channel(settings, reached_at, _webhook_token())
        with closing(Client(_address("--url", url) or settings.api(), settings.key())) as client:
            changes = plan(client, whole, wanted, kinds)
            for change in changes:
                if not dry_run:
                    make(client, change)
                if change.action in _DONE and not as_json:
                    verb = f"would {change.action}" if dry_run and change.action != "keep" else _DONE[change.action]
                    typer.echo(f"{verb:<13}{change.kind:<10}{plain(change.name)}")
    if as_json:
        listed = [{"kind": one.kind, "name": one.name, "action": one.action} for one in changes]
        print_json({"dry_run": dry_run, "changes": listed})
    if "rule" in kinds and not settings.people:
        typer.echo(
            "Warning: if the supervisor goes quiet, only the supervisor is told. "
            "Name one of SigNoz's own channels in signoz.people.",
            err=True,
        )
    if conflicts := [f"{one.kind} {one.name}" for one in changes if one.action == "conflict"]:
        fail(f"Left alone, because this command did not make them: {', '.join(conflicts)}. Choose another signoz.name.")


@app.command()
def export(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")],
    form: Annotated[Literal["json", "terraform"], typer.Option("--format", help="The kind of files.")] = "json",
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Write the alert rules and dashboards as files. Needs no server."""
    from reknit.provision.export import export as write

    with _configured(config) as whole:
        try:
            written, stale = write(whole, form, out.expanduser())
        except OSError as error:
            fail(f"Cannot write to {error.filename}: {error.strerror}.")
    if as_json:
        print_json({"files": list(map(str, written)), "stale": list(map(str, stale))})
        return
    typer.echo(f"Wrote {len(written)} files to {plain(out)}.")
    for path in stale:
        typer.echo(f"Warning: the configuration no longer has {plain(path)}; delete it.", err=True)


@contextmanager
def _configured(path: Path | None) -> Iterator["Config"]:
    from reknit.config.load import ConfigError, load_config
    from reknit.config.signoz import SigNozSetupError
    from reknit.evidence.protocol import EvidenceError

    try:
        yield load_config(path)
    except (ConfigError, SigNozSetupError, EvidenceError) as error:
        fail(error)


def _address(option: str, given: str | None) -> str | None:
    from reknit.config.signoz import address

    try:
        return given and address(given)
    except ValueError as error:
        fail(f"{option}: {error}.")


def _webhook_token() -> str:
    """Never a new one, which the supervisor would not know."""
    from reknit.protocol.tokens import find_token

    if not (token := find_token("webhook", "http://localhost")):
        fail("Set REKNIT_WEBHOOK_TOKEN to the supervisor's webhook token, or run this where `reknit serve` has run.")
    return token
