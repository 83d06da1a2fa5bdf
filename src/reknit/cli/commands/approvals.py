"""`reknit approvals`"""

import json
import time
from typing import TYPE_CHECKING, Annotated

import typer

from reknit.cli.common import AsJson, Limit, Url, connected, fail, plain, print_record

if TYPE_CHECKING:
    from reknit.presentation.approval_status import ApprovalStatus
    from reknit.protocol.approvals import Approval

app = typer.Typer(help="List the runs that wait for a person, and answer them.")

Id = Annotated[str, typer.Argument(metavar="ID", help="An approval's id, or its first four or more characters.")]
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
        found = api.approvals(state=None if everything else "pending", limit=limit)
    if as_json:
        print_record(found)
        return

    from reknit.cli.views.screen import Screen, ago

    screen = Screen()
    if not found:
        screen.line("No run has asked." if everything else "No run is waiting. --all lists earlier requests.")
        return
    rows = (
        (approval.id, ago(approval.asked_at), approval.service, approval.session, _state(approval), _outline(approval))
        for approval in found
    )
    screen.table(("ID", "Asked?", "Service?", "Session?", "State", "Call"), rows)
    screen.line()
    screen.line("Next: reknit approvals show ID, then approve ID or reject ID")


@app.command()
def show(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """The call in full, why it was held, and what each answer does."""
    with connected(url) as api:
        approval = api.approval(id)
    if as_json:
        print_record(approval)
        return

    from reknit.cli.views.screen import Screen, moment, text

    screen = Screen()
    waits = approval.state == "pending"
    screen.line(text(approval.tool, "bold"), f" in {approval.service}: {_state(approval)}")
    screen.line()
    facts = {
        "Warning": _status(approval).caveat,
        "Why": approval.explanation,
        "Insight": approval.insight,
        "Plan": "; ".join(approval.steps),
        "Score": approval.score,
        "Run": approval.run_id,
        "Session": approval.session,
        "Asked": moment(approval.asked_at),
        "Rejected at": waits and f"{moment(approval.expires_at)}, unless answered",
        "If approved": waits and approval.if_approved,
        "If rejected": waits and approval.if_rejected,
        "If it happened": waits
        and approval.kind == "unknown_write"
        and "Reject it with --result, and the run goes on.",
        "Note": approval.note,
    }
    screen.notes((name, fact) for name, fact in facts.items() if fact)
    screen.heading("Arguments")
    for line in json.dumps(approval.arguments, indent=2, ensure_ascii=False).split("\n"):
        screen.line(line)


@app.command()
def approve(id: Id, note: Note = None, url: Url = None, as_json: AsJson = False) -> None:
    """Allow that one call, with those arguments, once."""
    with connected(url) as api:
        _show_answer(api.approve(id, note=note), as_json)


@app.command()
def reject(id: Id, note: Note = None, result: Result = None, url: Url = None, as_json: AsJson = False) -> None:
    """Refuse it. The run rolls back if it can, and else stops."""
    try:
        found = {} if result is None else {"result": json.loads(result)}
    except ValueError:
        fail("""--result takes JSON, such as '{"booking": "X4J2"}', '"sent"' or null.""")
    with connected(url) as api:
        _show_answer(api.reject(id, note=note, **found), as_json)


def _show_answer(approval: "Approval", as_json: bool) -> None:
    if as_json:
        print_record(approval)
    else:
        effect = approval.if_approved if approval.state == "approved" else approval.if_rejected
        typer.echo(plain(f"{approval.state.capitalize()}: {_outline(approval)}. {effect}"))
        if caveat := _status(approval).caveat:
            typer.echo(caveat)


def _status(approval: "Approval") -> "ApprovalStatus":
    from reknit.presentation.approval_status import approval_status

    return approval_status(approval, time.time())


def _state(approval: "Approval") -> str:
    state = f"{approval.state} by {approval.decided_by}" if approval.decided_by else approval.state
    if _status(approval).caveat:
        state += ", agent not waiting" if approval.state == "pending" else ", not used"
    return state if approval.kind == "call" else f"{state} ({approval.kind.replace('_', ' ')})"


def _outline(approval: "Approval") -> str:
    listed = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in approval.arguments.items())
    return f"{approval.tool}({listed if len(listed) <= 60 else listed[:60] + '…'})"
