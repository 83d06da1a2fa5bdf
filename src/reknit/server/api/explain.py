"""Explanations, the chat, and the tools that it uses, for viewers."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any, Final

from fastapi import APIRouter, Body, HTTPException, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, TypeAdapter

from reknit.evidence.attributes import label
from reknit.explain.advisor import Advisor
from reknit.explain.answers import ChatEvent
from reknit.explain.facts import DEFAULT_TOKENS, Explanation
from reknit.explain.incident import explain
from reknit.explain.rollouts import rollouts_tool
from reknit.explain.signoz import signoz_tools
from reknit.explain.toolbox import Toolbox
from reknit.explain.tools import own_tools
from reknit.replies import Answer, ToolDescription, ToolResult
from reknit.server.auth import VIEWER
from reknit.server.services import Running, Services

router = APIRouter(prefix="/api/v1", tags=["Explain"], dependencies=[VIEWER])

_EVENT: Final = TypeAdapter(ChatEvent)


class ChatTurn(BaseModel):
    """An earlier question, with its answer."""

    question: str = Field(max_length=2000)
    answer: str = Field(max_length=20_000)


class ChatQuestion(BaseModel):
    """A question for the chat."""

    question: str = Field(max_length=2000, pattern=r"\S")
    history: list[ChatTurn] = Field(default=[], max_length=100, description="Earlier turns, oldest first.")

    @property
    def turns(self) -> list[tuple[str, str]]:
        """The history, as pairs of a question and its answer."""
        return [(turn.question, turn.answer) for turn in self.history]


def advisor_of(services: Services) -> Advisor:
    """An advisor with the configured models, and tools that read this supervisor."""
    config = services.supervisor.config
    tools = own_tools(services.evidence, services.state_store)
    tools.append(rollouts_tool(services.state_store))
    if config.models.signoz_mcp:
        tools += signoz_tools(config.models.signoz_mcp, config.signoz)
    return Advisor(config.models, Toolbox(tools))


@router.get("/explain/{id}", responses={404: {"description": "There is none with this id"}})
def get_explanation(
    services: Running,
    id: str,
    tokens: Annotated[int, Query(ge=1, description="The least useful facts are dropped to fit.")] = DEFAULT_TOKENS,
) -> Explanation:
    """The explanation of an incident, a run or a trace. No model is used."""
    if found := explain(id, services.evidence, services.state_store):
        return found.within(tokens)
    raise HTTPException(404, f"There is no incident, run or trace {label(id)!r}. `reknit runs` lists runs.")


@router.post("/ask")
async def ask(services: Running, asked: ChatQuestion) -> Answer:
    """The chat's answer. If no model answers, it is the plain summary of recent incidents, with a notice."""
    return await advisor_of(services).ask(asked.question, asked.turns)


@router.post("/ask/stream", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}})
async def ask_streaming(services: Running, asked: ChatQuestion) -> StreamingResponse:
    """Server-sent events, each a JSON object whose `type` is `text`, `tool`, `notice` or, last, `answer`."""

    async def events() -> AsyncIterator[bytes]:
        async with aclosing(chat_events(services, asked)) as source:
            async for event in source:
                yield _EVENT.dump_json(event)

    return event_stream(events())


async def chat_events(services: Services, asked: ChatQuestion) -> AsyncGenerator[ChatEvent, None]:
    """The events of the chat's answer, of which the answer itself is the last."""
    queue = asyncio.Queue[ChatEvent | None]()
    asking = asyncio.create_task(advisor_of(services).ask(asked.question, asked.turns, queue.put_nowait))
    asking.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while event := await queue.get():
            yield event
        yield ChatEvent(type="answer", answer=await asking)
    finally:
        asking.cancel()  # nobody is listening, so no more tokens are spent


def event_stream(documents: AsyncIterator[bytes]) -> StreamingResponse:
    """JSON documents as server-sent events."""
    events = (b"data: " + document + b"\n\n" async for document in documents)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # or nginx would hold them until the end
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


@router.get("/tools")
def list_tools(services: Running) -> list[ToolDescription]:
    """The read-only tools of the chat and of MCP."""
    tools = advisor_of(services).toolbox.tools.values()
    return [ToolDescription(name=tool.name, description=tool.description, input_schema=tool.schema) for tool in tools]


@router.post("/tools/{name}")
async def call_tool(services: Running, name: str, arguments: Annotated[dict[str, Any], Body()]) -> ToolResult:
    """Call one of the read-only tools."""
    return await advisor_of(services).toolbox.call(name, arguments)
