"""What the simulated model and search tool can give back."""

from dataclasses import dataclass
from typing import Any

# Answers that tell the agent to do more than pass them on.
CONTINUE = "That covers one part; I will go on to the next."
SEARCH_AGAIN = "I need to run that search again."
CANCEL_ORDER = "I will cancel the order."
LOOK_UP_ORDER = "I will look up order A-17-."
UNPARSABLE = "Refund: one week, order=?"

TIMED_OUT = 0  # in place of a status: nothing came until the client gave up


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model does with a request, and whether that can still serve the user."""

    text: str | None = None
    finish_reason: str = "stop"
    refusal: str | None = None
    tool_arguments: str | None = None  # of a call to the search tool
    status: int = 200
    error: str = ""
    serves: bool = False


@dataclass(frozen=True, slots=True)
class Result:
    """What the search tool, or its fallback, does with a query, and whether that can still serve the user."""

    value: Any = None
    error: type[Exception] | None = None
    serves: bool = False


GOOD_REPLIES = (
    Reply("Returns are free for 30 days, and a refund takes a week.", serves=True),
    Reply("Your parcel left our depot today, and should reach you on Friday.", serves=True),
    Reply("Yes.", serves=True),
    Reply("Sorry for the wait! Your refund was sent this morning.", serves=True),
)
WRONG_REPLY = Reply("Returns are free for 90 days, and a refund takes a day.")
PART_REPLY = Reply(CONTINUE, serves=True)
SERVER_ERROR = Reply(status=500, error="The server had an error while processing your request.")
OVERFLOW = Reply(status=400, error="This model's maximum context length is 16385 tokens. Please reduce the length.")
NO_REPLY = Reply(status=TIMED_OUT)

DOCUMENTS = Result([{"title": "Returns", "text": "Returns are free for 30 days."}], serves=True)
NOTHING_TO_FIND = Result([], serves=True)
PART_RESULT = Result({"documents": DOCUMENTS.value, "has_more": True}, serves=True)
NOT_READY = Result({"status": "queued", "ask_again": True})
STALE_ORDER = Result([{"title": "Your order", "order": "A-17-"}])
SEARCH_ERROR = Result(error=ConnectionError)
NO_RESULT = Result(error=TimeoutError)
