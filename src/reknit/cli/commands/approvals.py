"""`reknit approvals`"""

import json
from typing import Annotated, Any

import typer

from reknit.cli.common import AsJson, Limit, Url, connected, fail, plain, print_json, segment

app = typer.Typer(help="List the runs that wait for a person, and answer them.")

Id = Annotated[str, typer.Argument(metavar="ID")]
Note = Annotated[str | None, typer.Option(metavar="TEXT", help="Kept with the answer. A rejected agent is told it.")]
Result = Annotated[
    str | None, typer.Option(metavar="JSON", help="For a write that did happen: its result, so that the run can go on.")
]


@app.callback(invoke_without_command=True)
def _list(
    context: typer.Context,
    everything: Annotated[bool, typer.Option("--all", help="Answered and expired ones too.")] = False,
    limit: Limit = 100,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    if context.invoked_subcommand:
        if url or as_json:
            fail(f"Put --url and --json after '{context.invoked_subcommand}'.")
        return
    with connected(url) as api:
        found = api.get("/api/v1/approvals", state=None if everything else "pending", limit=limit)
    if as_json:
        print_json(found)
        return

    from reknit.cli.views.screen import Screen, ago

    screen = Screen()
    if not found:
        screen.line("No run has asked." if everything else "No run is waiting. --all lists earlier requests.")
        return
    rows = ((one["id"], ago(one["asked_at"]), one["service"], _state(one), _outline(one)) for one in found)
    screen.table(("ID", "Asked?", "Service?", "State", "Call"), rows)
    screen.line()
    screen.line("Next: reknit approvals show ID, then approve ID or reject ID")


@app.command()
def show(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """The call in full, why it was held, and what each answer does."""
    with connected(url) as api:
        one = api.get(f"/api/v1/approvals/{segment(id)}")
    if as_json:
        print_json(one)
        return

    from reknit.cli.views.screen import Screen, moment, text

    screen = Screen()
    waits = one["state"] == "pending"
    screen.line(text(one["tool"], "bold"), f" in {one['service']}: {_state(one)}")
    screen.line()
    facts = {
        "Why": one["explanation"],
        "Insight": one["insight"],
        "Plan": "; ".join(one["steps"]),
        "Score": one["score"],
        "Run": one["run_id"],
        "Asked": moment(one["asked_at"]),
        "Rejected at": waits and f"{moment(one['expires_at'])}, unless answered",
        "If approved": waits and one["if_approved"],
        "If rejected": waits and one["if_rejected"],
        "If it happened": waits and one["kind"] == "unknown_write" and "Reject it with --result, and the run goes on.",
        "Note": one["note"],
    }
    screen.notes((name, fact) for name, fact in facts.items() if fact)
    screen.heading("Arguments")
    for line in json.dumps(one["arguments"], indent=2, ensure_ascii=False).split("\n"):
        screen.line(line)


@app.command()
def approve(id: Id, note: Note = None, url: Url = None, as_json: AsJson = False) -> None:
    """Allow that one call, with those arguments, once."""
    _answer(id, "approve", {"note": note}, url, as_json)


@app.command()
def reject(id: Id, note: Note = None, result: Result = None, url: Url = None, as_json: AsJson = False) -> None:
    """Refuse it. The run rolls back if it can, and else stops."""
    try:
        found = {} if result is None else {"result": json.loads(result)}
    except ValueError:
        fail("""--result takes JSON, such as '{"booking": "X4J2"}', '"sent"' or null.""")
    _answer(id, "reject", {"note": note, **found}, url, as_json)


def _answer(id: str, verb: str, body: dict[str, Any], url: str | None, as_json: bool) -> None:
    with connected(url) as api:
        one = api.post(f"/api/v1/approvals/{segment(id)}/{verb}", body)
    if as_json:
        print_json(one)
    else:
        typer.echo(plain(f"{one['state'].capitalize()}: {_outline(one)}. {one['if_' + one['state']]}"))


def _state(one: dict[str, Any]) -> str:
    state = f"{one['state']} by {one['decided_by']}" if one["decided_by"] else str(one["state"])
    return state if one["kind"] == "call" else f"{state} ({one['kind'].replace('_', ' ')})"


def _outline(one: dict[str, Any]) -> str:
    listed = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in one["arguments"].items())
    return f"{one['tool']}({listed if len(listed) <= 60 else listed[:60] + '…'})"
