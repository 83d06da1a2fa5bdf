"""The attributes that evidence adds, and safe readings of those that anyone may have set to anything."""

from typing import Final

from reknit.protocol import names
from reknit.protocol.records import Span

INSTRUMENTOR: Final = "otel.scope.name"  # on spans that the guard did not make
EVENT_NAME: Final = "event.name"
DIALECT: Final = "reknit.dialect"  # the conventions from which the span was translated
REPEAT: Final = "reknit.repeat"  # in place of its kind, on a span that reports a call which another span reports too
STAND_IN: Final = "reknit.stand_in"  # on the run's span that is made up for a trace whose root is itself a call
UNTIMED: Final = "reknit.untimed"  # on the spans that are made up for a transcript, whose times only keep its order
UNENDED: Final = "reknit.unended"  # on a span that was recorded with no end: its duration and outcome are unknown
UNSEEN_CALLS: Final = "reknit.unseen_calls"  # on the span of a run whose log tells of calls that it does not hold
UNPRICEABLE: Final = "reknit.usage.unpriceable"  # on a call whose usage was understood only in part
FAILS_PARENT: Final = "reknit.fails_parent"  # on the failed part of a tool call whose own span shows no outcome
REASONING_TOKENS: Final = "gen_ai.usage.reasoning.output_tokens"
CACHE_WRITE_1H_TOKENS: Final = "reknit.usage.cache_write_1h_tokens"
TOTAL_TOKENS: Final = "gen_ai.usage.total_tokens"
RESPONSE_ID: Final = "gen_ai.response.id"
ARGUMENTS: Final = "gen_ai.tool.call.arguments"
RESULT: Final = "gen_ai.tool.call.result"

MAX_LABEL: Final = 200
_NUMBERS: Final = (int, float)


def label(value: object) -> str:
    """A name from telemetry, made fit to show and for any database to index."""
    text = str(value)[:MAX_LABEL].replace("\0", "\ufffd")
    return text if text.isascii() else text.encode(errors="replace").decode()


def amount(value: object) -> float | None:
    """A count or a cost, which may have been sent as text. None if it is absent or absurd."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            return None
    return value if isinstance(value, _NUMBERS) and 0 <= value < 1e12 else None


def count(value: object) -> int:
    """A whole count from an attribute, or 0 if it is absent or absurd."""
    return 0 if value is None else int(amount(value) or 0)


def is_embedding(call: Span) -> bool:
    """Whether a model call asked for embeddings, as far as its names and its usage tell."""
    named = "embed" in f"{call.name} {call.attributes.get(names.MODEL)}".lower()
    return named and not count(call.attributes.get(names.OUTPUT_TOKENS))
