"""`reknit cures`"""

from typing import TYPE_CHECKING, Annotated

import typer

from reknit.cli.common import AsJson, Url, connected, fail, plain, print_json, print_record

if TYPE_CHECKING:
    from reknit.client.api import Api
    from reknit.store.incidents import Incident

app = typer.Typer(help="List the cures in force, and steer them. Every action is recorded with your login name.")

Id = Annotated[str, typer.Argument(metavar="ID", help="An incident, or one of its leases.")]
Service = Annotated[
    str | None, typer.Option(metavar="NAME", help="Silence it in this service alone.", show_default="every service")
]
Environment = Annotated[str | None, typer.Option(metavar="NAME", help="Needed only if the service has several.")]


@app.callback(invoke_without_command=True)
def _list(context: typer.Context, url: Url = None, as_json: AsJson = False) -> None:
    if context.invoked_subcommand:
        if url or as_json:
            fail(f"Put --url and --json after '{context.invoked_subcommand}'.")
        return
    with connected(url) as api:
        found = api.cures()
    if as_json:
        print_record(found)
        return

    from reknit.cli.views.cures import show_cures

    show_cures(found)


@app.command()
def apply(
    cure: Annotated[str, typer.Argument(help="As in reknit.yaml: break_circuit, or 'set_knob: {values: {k: 5}}'.")],
    service: Annotated[str, typer.Option(metavar="NAME", help="The service whose agents get the cure.")],
    failure: Annotated[str, typer.Option(metavar="MODE", help="The failure mode whose measure judges the cure.")],
    target: Annotated[str | None, typer.Option(metavar="NAME", help="The tool, model or run name.")] = None,
    environment: Environment = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Apply a cure by hand. It is verified like any other."""
    import yaml

    try:
        entry = yaml.safe_load(cure)
    except yaml.YAMLError as error:
        fail(f"The cure is not valid YAML: {error}")
    with connected(url) as api:
        incident = api.apply_cure(entry, service=service, environment=environment, failure=failure, target=target)
    _show_action(incident, as_json)


@app.command()
def approve(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """Apply what a dry run proposed."""
    with connected(url) as api:
        _show_action(api.approve_proposal(id), as_json)


@app.command()
def extend(
    id: Id,
    by: Annotated[str, typer.Option(metavar="TIME", help="Such as 30m or 2h.")] = "1h",
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Make a lease last longer."""
    with connected(url) as api:
        _show_action(api.extend_cure(id, by), as_json)


@app.command()
def revert(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """End a cure now, and take the incident over: Reknit tries nothing else for it."""
    with connected(url) as api:
        _show_action(api.revert_cure(id), as_json)


@app.command()
def silence(
    failure: Annotated[str, typer.Argument(metavar="MODE", help="The failure mode, such as tool_errors.")],
    lasting: Annotated[str, typer.Option("--for", metavar="TIME", help="Such as 30m or 2d.")] = "1h",
    end: Annotated[bool, typer.Option("--end", help="End the silence now.")] = False,
    service: Service = None,
    environment: Environment = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Open no incident for a failure mode, for a time."""
    outcome = "watched again" if end else f"silenced for {lasting}"
    with connected(url) as api:
        api.silence(failure, None if end else lasting, service=service, environment=environment)
        _confirm(api, as_json, f"{failure} is {outcome}.")


@app.command()
def pause(url: Url = None, as_json: AsJson = False) -> None:
    """Apply no new cure. Faults are paged instead; cures in force run their course."""
    with connected(url) as api:
        api.pause()
        _confirm(api, as_json, "Paused. `reknit cures resume` undoes this.")


@app.command()
def resume(url: Url = None, as_json: AsJson = False) -> None:
    """End a pause."""
    with connected(url) as api:
        api.resume()
        _confirm(api, as_json, "Resumed.")


@app.command()
def test_page(url: Url = None, as_json: AsJson = False) -> None:
    """Send a real page to every configured channel, and then resolve it."""
    with connected(url) as api:
        errors = api.send_test_page()
    if as_json:
        print_json({"channels": [{"delivered": error is None, "error": error} for error in errors]})
    elif not errors:
        fail("No channel is configured, so pages go only to the supervisor's log. Add one under `page:`.")
    else:
        for number, error in enumerate(errors, 1):
            typer.echo(f"Channel {number}: {plain(error or 'delivered')}")
    raise typer.Exit(1 if any(errors) or not errors else 0)


def _show_action(incident: "Incident", as_json: bool) -> None:
    if as_json:
        print_record(incident)
        return
    last = next(stage for stage in reversed(incident.stages) if stage.name == "heal")
    typer.echo(plain(last.summary))
    typer.echo(f"See: reknit incidents {incident.id}")


def _confirm(api: "Api", as_json: bool, message: str) -> None:
    """End an action that is about no one incident. Its JSON is that of `reknit cures`."""
    if as_json:
        print_record(api.cures())
    else:
        typer.echo(plain(message))
