"""`reknit rollouts`"""

import time
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer
from typer.core import TyperGroup

from reknit.cli.common import AsJson, Limit, Url, connected, fail, plain, print_record

if TYPE_CHECKING:
    from reknit.client.api import Api
    from reknit.store.rollouts import ChangeKind, Rollout, RolloutChange

# 1 is an error, and 2 a mistake in the command.
EXIT_STATUS: Final = {"proved": 0, "harmful": 3, "no_gain": 4, "inconclusive": 5, None: 6}
_POLL_SECONDS: Final = 1.0
_OUTAGE_SECONDS: Final = 600.0  # for which `wait` outlasts a supervisor that does not answer
_FORMS: Final = {"model": "OLD=NEW", "prompt": "NAME=VERSION", "knob": "NAME=VALUE"}


class _ListByDefault(TyperGroup):
    """Reads `rollouts [ID]` as `rollouts show [ID]`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Put `show` before arguments that name no subcommand."""
        is_named = bool(args) and (args[0] in self.commands or args[0] in ctx.help_option_names)
        if not is_named and (misplaced := next((word for word in args if word in self.commands), None)):
            fail(f"Put --url and --json after '{misplaced}'.")
        return super().parse_args(ctx, args if is_named else ["show", *args])


app = typer.Typer(
    cls=_ListByDefault,
    help="Prove a change of model, prompt or knob on live traffic. With no command, list rollouts, or show one by ID.",
)


def _id(typed: str) -> str:
    """A pipeline may pass an unset variable, or an id with the quotes that `jq` leaves on it."""
    if not (id := typed.strip().strip('"').lower()):
        raise typer.BadParameter("it is empty.")
    return id


Id = Annotated[str, typer.Argument(metavar="ID", callback=_id, help="A rollout's id, as `reknit rollouts` lists it.")]
Several = list[str] | None  # so that a repeated option is refused, rather than all but the last ignored


@app.command()
def show(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Show this rollout in full.")] = None,
    limit: Limit = 100,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List rollouts, or show what one has measured. The word `show` may be left out."""
    with connected(url) as api:
        found = api.rollout(_id(id)) if id else api.rollouts(limit=limit)
    _print(found, as_json)


@app.command()
def start(
    service: Annotated[str, typer.Option(metavar="NAME", help="The service to try it in.")],
    model: Annotated[Several, typer.Option(metavar="OLD=NEW", help="Send the calls for one model to another.")] = None,
    prompt: Annotated[Several, typer.Option(metavar="NAME=VERSION", help="A version of a reknit.prompt.")] = None,
    knob: Annotated[Several, typer.Option(metavar="NAME=VALUE", help="A value for a reknit.knob.")] = None,
    release: Annotated[
        Several, typer.Option(metavar="VERSION", help="Compare a canary that your deployer has split off.")
    ] = None,
    margin: Annotated[
        float, typer.Option(metavar="SHARE", help="How much worse any outcome may be: 0.05 is 5 points.")
    ] = 0.05,
    goal: Annotated[
        str | None, typer.Option(metavar="NAME", help="cost, time or a score, in which it must also be better.")
    ] = None,
    judge: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Have reknit.judge score this share of both sides' runs.")
    ] = None,
    lasting: Annotated[str, typer.Option("--for", metavar="TIME", help="The time allowed for a verdict.")] = "7d",
    environment: Annotated[
        str | None, typer.Option(metavar="NAME", help="Needed only if the service has several.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check it, and say how long it would take.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Try one change on 10% of sessions, and widen it as the evidence allows."""
    change = _change({"model": model, "prompt": prompt, "knob": knob, "release": release})
    with connected(url) as api:
        rollout = api.start_rollout(
            change,
            service=service,
            environment=environment,
            margin=margin,
            goal=goal,
            judge=judge,
            lasting=lasting,
            dry_run=dry_run,
        )
    if as_json:
        print_record(rollout)
        return

    from reknit.cli.views.rollouts import show_start

    show_start(rollout, dry_run=dry_run)


@app.command()
def stop(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """End a rollout now, so that every session is back on the old side."""
    with connected(url) as api:
        rollout = api.stop_rollout(id)
    if as_json:
        print_record(rollout)
    else:
        typer.echo(plain(f"Rollout {rollout.id} has ended, since {rollout.ended_because}."))


@app.command()
def extend(
    id: Id,
    lasting: Annotated[str, typer.Option("--for", metavar="TIME", help="From now.")] = "30d",
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Allow more time for a verdict or, once the change is proved, before it lapses."""
    with connected(url) as api:
        rollout = api.extend_rollout(id, lasting)
    if as_json:
        print_record(rollout)
    else:
        typer.echo(plain(rollout.events[-1].summary))


@app.command()
def wait(
    id: Id,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give up after this long, such as 2h. The rollout goes on.")
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Wait for the verdict, and exit by it: 0 proved, 3 harmful, 4 no_gain, 5 inconclusive, 6 none in time."""
    from reknit.config.units import seconds

    try:
        until = time.monotonic() + (seconds(timeout) if timeout else float("inf"))
    except ValueError as error:
        raise typer.BadParameter(f"{error}.", param_hint="--timeout") from None
    with connected(url) as api:
        rollout = _await_verdict(api, id, until)
    _print(rollout, as_json)
    raise typer.Exit(EXIT_STATUS[rollout.verdict])


def _change(options: "dict[ChangeKind, Several]") -> "RolloutChange":
    from reknit.store.rollouts import RolloutChange

    given = [(kind, text) for kind, texts in options.items() for text in texts or ()]
    if len(given) != 1:
        raise typer.BadParameter("give exactly one of --model, --prompt, --knob and --release.")
    kind, text = given[0]
    if kind == "release":
        return RolloutChange(kind=kind, value=text.strip())
    name, equals, value = map(str.strip, text.partition("="))
    if not (name and equals and (value or kind == "knob")):
        raise typer.BadParameter(f"write it as {_FORMS[kind]}, not {text!r}.", param_hint=f"--{kind}")
    return RolloutChange(kind=kind, name=name, value=value)


def _await_verdict(api: "Api", id: str, until: float) -> "Rollout":
    """A rollout outlives a restart of the supervisor, so the wait does too."""
    from reknit.client.api import ApiError

    rollout = api.rollout(id)
    answered_at = time.monotonic()
    while rollout.verdict is None and (left := until - time.monotonic()) > 0:
        time.sleep(min(_POLL_SECONDS, left))
        try:
            rollout = api.rollout(id)
        except ApiError as error:
            is_away = error.status is None or error.status >= 500
            if not is_away or time.monotonic() > answered_at + _OUTAGE_SECONDS:
                raise
        else:
            answered_at = time.monotonic()
    return rollout


def _print(found: "Rollout | list[Rollout]", as_json: bool) -> None:
    if as_json:
        print_record(found)
        return

    from reknit.cli.views.rollouts import show_rollout, show_rollouts

    if isinstance(found, list):
        show_rollouts(found)
    else:
        show_rollout(found)
