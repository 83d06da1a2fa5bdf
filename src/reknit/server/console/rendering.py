"""Templates as responses, with what every page's frame needs."""

from typing import Any, Final
from urllib.parse import quote, urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from reknit.measures.modes import is_absence
from reknit.presentation import formats
from reknit.presentation.approval_status import ANSWER_WORDS, approval_status
from reknit.presentation.incident_levels import incident_levels
from reknit.presentation.incident_status import STATES, incident_status
from reknit.presentation.runs import run_cost, run_status, run_tone
from reknit.presentation.trial_findings import findings
from reknit.server.api import faults
from reknit.server.console.access import session_of, submissions_of
from reknit.server.console.submissions import MISTAKE_PARAMETER, Submission, new_token
from reknit.server.services import Services
from reknit.store.approvals import ApprovalStore

templates: Final = Environment(
    loader=PackageLoader("reknit.server.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters.update(formats.FILTERS, status=incident_status, findings=findings, levels=incident_levels)
templates.filters.update(approval_status=approval_status, run_status=run_status, run_tone=run_tone, run_cost=run_cost)
templates.globals.update(STATES=STATES, ANSWER_WORDS=ANSWER_WORDS, is_absence=is_absence, submission_token=new_token)


def page(request: Request, template: str, **values: Any) -> HTMLResponse:
    """A page in the frame, with the counts that its menu shows.

    After a form's mistake, `mistake` is its message and `typed` has the form's fields. Otherwise both are empty.
    """
    services: Services = request.app.state.services
    now = services.supervisor.clock()
    waiting = {
        "incidents": len(services.state_store.open_incidents()),
        "approvals": ApprovalStore(services.database).count_pending(now),
    }
    sent = _refused_submission(request)
    return render(request, template, waiting=waiting, now=now, mistake=sent.problem, typed=sent.typed, **values)


def _refused_submission(request: Request) -> Submission:
    id = request.query_params.get(MISTAKE_PARAMETER)
    own = submissions_of(request)
    return (own.find(id) if own and id else None) or Submission()


def render(request: Request, template: str, *, code: int = 200, **values: Any) -> HTMLResponse:
    """A template as a response."""

    def here(**changes: object) -> str:
        """This page's link, with other parameters."""
        parameters = {**request.query_params, MISTAKE_PARAMETER: None, **changes}
        query = urlencode({key: value for key, value in parameters.items() if value})
        return quote(request.scope["path"]) + (f"?{query}" if query else "")

    shared = {
        "session": session_of(request),
        "section": request.scope["path"].split("/")[1],
        "here": here,
        "in_demo": faults.in_demo(),
        "waiting": {},
        "mistake": None,
    }
    text = templates.get_template(template).render({**shared, **values})
    return HTMLResponse(text.encode(errors="replace"), code)


def go_to(*path: str, **query: str) -> RedirectResponse:
    """A redirect to the page with these path segments and parameters."""
    address = "/" + "/".join(quote(part, safe="") for part in path)
    return RedirectResponse(f"{address}?{urlencode(query)}" if query else address, 303)
