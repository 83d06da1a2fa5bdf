"""Ask: the chat."""

from typing import Annotated

from fastapi import Form, HTTPException, Query, Request, Response

from reknit.server.api import explain, reports
from reknit.server.console import forms
from reknit.server.console.access import Reader, Sender
from reknit.server.console.rendering import go_to, page
from reknit.server.console.routing import page_router
from reknit.server.services import Running

router = page_router()


@router.get("/ask")
def show_chat(
    request: Request, services: Running, _: Reader, q: Annotated[str, Query(max_length=2000)] = ""
) -> Response:
    """The chat's page. A link fills the question in, and never sends it: that would spend tokens."""
    return page(request, "ask.html", q=q, models=[model.name for model in services.supervisor.config.models.use])


@router.post("/ask")
async def ask(
    services: Running, _: Sender, question: Annotated[str, Form()], history: Annotated[str, Form()] = "[]"
) -> Response:
    """Stream the chat's answer."""
    asked = forms.checked(explain.ChatQuestion, {"question": question, "history": forms.value(history)})
    return await explain.ask_streaming(services, asked)


@router.get("/open/{id}")
def open_cited(services: Running, _: Reader, id: str) -> Response:
    """Go to the incident or run with this id, since an answer does not say which it cites."""
    try:
        return go_to("incidents", reports.get_incident(services, id).id)
    except HTTPException:
        return go_to("runs", reports.get_run(services, id).run.id)
