"""Ask: the chat."""

import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress
from typing import Annotated, Final, NamedTuple

import msgspec
from fastapi import Form, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from reknit.evidence.attributes import label
from reknit.explain.advisor import HOW_TO_ADD_A_MODEL
from reknit.replies import Answer
from reknit.server.api import explain, reports
from reknit.server.console import forms
from reknit.server.console.access import Reader, Sender
from reknit.server.console.answer_html import MOST_NEARBY, answer_html
from reknit.server.console.rendering import go_to, page, templates
from reknit.server.console.routing import page_router
from reknit.server.services import Running, Services
from reknit.store.conversations import MOST_CONVERSATIONS, ConversationStore, StoredTurn
from reknit.store.database import UNAVAILABLE

router = page_router()

_REMEMBERED: Final = 10  # turns
_LISTED: Final = 10  # conversations
_EXAMPLE_RUNS: Final = 3  # of an incident, as its explanation reads them

Draft = Annotated[str, Query(max_length=2000)]


class _Turn(NamedTuple):
    at: float
    by: str
    question: str
    answer: Answer
    html: str

    @classmethod
    def of(cls, stored: StoredTurn) -> "_Turn":
        answer = msgspec.json.decode(stored.answer, type=Answer)
        return cls(stored.at, stored.by, stored.question, answer, answer_html(answer))


@router.get("/ask")
def show_chat(request: Request, services: Running, _: Reader, q: Draft = "") -> Response:
    """The page of a new conversation. A link fills the question in, and never sends it: that would spend tokens."""
    return _chat_page(request, services, secrets.token_hex(8), [], q)


@router.get("/ask/{id}")
def show_conversation(request: Request, services: Running, _: Reader, id: str) -> Response:
    """The page of a conversation, which anyone who is signed in can read and go on with."""
    turns = ConversationStore(services.database).turns(label(id))
    if not turns:
        raise HTTPException(404, f"There is no such conversation. Only the latest {MOST_CONVERSATIONS} are kept.")
    return _chat_page(request, services, id, turns, "")


def _chat_page(request: Request, services: Services, id: str, turns: list[StoredTurn], draft: str) -> Response:
    return page(
        request,
        "ask.html",
        id=id,
        turns=[_Turn.of(turn) for turn in turns],
        earlier=[] if turns else ConversationStore(services.database).latest(_LISTED),
        q=draft,
        models=[model.name for model in services.supervisor.config.models.use],
        how_to_add_a_model=HOW_TO_ADD_A_MODEL,
    )


@router.post("/ask")
def ask(
    services: Running,
    session: Sender,
    question: Annotated[str, Form()],
    conversation: Annotated[str, Form(pattern="^[0-9a-f]{16}$")],
) -> Response:
    """Stream the chat's answer. The last event has the turn as HTML, and the conversation's address."""
    store = ConversationStore(services.database)
    earlier = map(_Turn.of, store.turns(conversation)[-_REMEMBERED:])
    history = [{"question": turn.question, "answer": turn.answer.text[:20_000]} for turn in earlier]
    asked = forms.checked(explain.ChatQuestion, {"question": question, "history": history})

    def keep(answer: Answer) -> dict[str, str]:
        encoded = msgspec.Raw(msgspec.json.encode(answer))
        turn = StoredTurn(at=services.supervisor.clock(), by=session.caller.name, question=question, answer=encoded)
        last = {"type": "answer", "html": templates.get_template("turn.html").render(turn=_Turn.of(turn))}
        with suppress(*UNAVAILABLE):  # an answer that has been paid for is shown, even if it cannot be kept
            store.add(conversation, turn)
            last["address"] = f"/ask/{conversation}"
        return last

    async def events() -> AsyncIterator[bytes]:
        async with aclosing(explain.chat_events(services, asked)) as source:
            async for event in source:
                yield msgspec.json.encode(await run_in_threadpool(keep, event.answer) if event.answer else event)

    return explain.event_stream(events())


@router.get("/open/{id}")
def open_cited(
    services: Running, _: Reader, id: str, near: Annotated[list[str] | None, Query(max_length=MOST_NEARBY)] = None
) -> Response:
    """Go to the incident, run or span with this id. A span is looked for in the runs and incidents that are `near`."""
    if services.state_store.incident(label(id)):
        return go_to("incidents", id)
    with suppress(HTTPException):
        return go_to("runs", reports.get_run(services, id).run.id)
    for run_id in dict.fromkeys(_runs_of(services, near or [])):
        detail = services.evidence.run(run_id)
        if detail and any(span.span_id == id for span in detail.spans):
            return go_to("runs", detail.run.id, span=id)
    if address := services.evidence.trace_url(id):
        return RedirectResponse(address, 303)
    raise HTTPException(404, f"No incident, run or span has the id {label(id)!r}. It may be past its retention.")


def _runs_of(services: Services, ids: list[str]) -> Iterator[str]:
    for id in ids:
        incident = services.state_store.incident(label(id))
        yield from incident.run_ids[-_EXAMPLE_RUNS:] if incident else [id]
