"""A run that was recorded as a conversation or a log, and the spans that stand for it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Final

from reknit.evidence.attributes import ARGUMENTS, RESULT, UNENDED, UNSEEN_CALLS, UNTIMED, label
from reknit.evidence.files.base import Json
from reknit.evidence.files.fields import Moment, present, seconds
from reknit.evidence.files.messages import AskedCall, Message, texts_of
from reknit.evidence.files.replies import Reply
from reknit.evidence.files.usage import find_usage, usage_attributes
from reknit.formats import Usage
from reknit.formats.turns import ToolResult
from reknit.guard.signs.results import is_error
from reknit.protocol import names
from reknit.protocol.records import Span

_STEP: Final = 0.001  # where there are no times, these only keep the order
_FREE: Final = Usage(0, 0)  # a call that a gateway answered from its cache
_MOST_STATED_CALLS: Final = 100_000


@dataclass(slots=True, kw_only=True)
class Call:
    """A model call or a tool call of a run."""

    number: int
    start: float
    end: float
    failure: str | None = None


@dataclass(slots=True, kw_only=True)
class ModelCall(Call):
    """A model call. What was not recorded is None."""

    model: Any = None
    usage: Usage | None = None
    cost: float | None = None
    reply: Reply = field(default_factory=Reply)


@dataclass(slots=True, kw_only=True)
class ToolCall(Call):
    """A tool call, whose result is None until it is answered."""

    asked: AskedCall
    result: Any = None


class RecordedRun:
    """Collects a run's calls, in order, and matches each tool's result to its call."""

    def __init__(self, service: str, trace_id: str, name: str, session: str | None = None) -> None:
        self.service = label(service)
        self.trace_id = trace_id
        self._root_id = "f" + trace_id[1:16]  # which no call's number reaches
        self.name = label(name)
        self.session = session
        self.failure: str | None = None
        self.has_unseen_calls = False  # the log tells of calls that are not in it
        self.models: list[ModelCall] = []
        self.tools: dict[int, ToolCall] = {}
        self._count = 0
        self._first: float | None = None
        self._last = 0.0
        self._before = 0.0
        self._now = 0.0
        self._in_reply = False
        self._answered: list[ToolCall] = []
        # The calls that wait for a result: by id, and for results without one, the last turn's by name and in order.
        self._by_id: dict[str, list[ToolCall]] = {}
        self._last_turn: dict[int, ToolCall] = {}

    def advance(self, moment: Moment | None) -> None:
        """Note the time of the next record. A run that is given none is untimed."""
        if moment is None:
            return
        now = seconds(moment)
        self._before = now if self._first is None else min(self._now, now)
        self._first = now if self._first is None else min(self._first, now)
        self._now = now
        self._last = max(self._last, now)

    @property
    def last_interval(self) -> tuple[float, float]:
        """The times of the last two records."""
        return self._before, self._now

    def add_model_call(self, model: Any = None, usage: Usage | None = None, cost: float | None = None) -> ModelCall:
        """Add a model call, which took the time since the record before."""
        self._count += 1
        call = ModelCall(number=self._count, start=self._before, end=self._now, model=model, usage=usage, cost=cost)
        self.models.append(call)
        return call

    def add_tool_call(self, asked: AskedCall) -> ToolCall:
        """Add a tool call, whose result the caller will `settle`."""
        self._count += 1
        call = ToolCall(number=self._count, start=self._now, end=self._now, asked=asked)
        self.tools[call.number] = call
        return call

    def settle(self, call: ToolCall, content: Any, *, failed: bool = False) -> None:
        """Give a tool call its result."""
        call.result = texts_of(content)
        call.end = max(call.start, self._now)
        if failed or is_error(call.result):
            call.failure = str(call.result)[:500]
        self._answered.append(call)

    def add_message(self, message: Message, model: Any = None) -> None:
        """Add a conversation's next message. Each of the agent's replies is a model call."""
        continues = self._in_reply and message.is_item
        self._in_reply = message.by_agent
        self.has_unseen_calls |= message.may_be_agent
        if message.by_agent and not continues:
            usage, answered_by, cost = find_usage(message.fields)
            self.add_model_call(answered_by or model, usage, cost)
        if message.by_agent:
            self.models[-1].reply.add_message(message)
        if message.calls:
            self._ask(message, continues=continues)
        for result in message.results:
            self._answer(result)

    def _ask(self, message: Message, *, continues: bool) -> None:
        if not continues:
            self._last_turn = {}
        ids: dict[str, list[ToolCall]] = {}
        for asked in message.calls:
            call = self.add_tool_call(asked)
            if not message.by_agent:  # it still takes its own result
                del self.tools[call.number]
            ids.setdefault(asked.id, []).append(call)
            self._last_turn[call.number] = call
        self._by_id.update(ids)  # some models use the same ids in every turn

    def _answer(self, result: ToolResult) -> None:
        by_id = self._by_id.get(str(result.call_id), ()) if result.call_id else ()
        for call in by_id:
            if call.result is None:
                break
        else:
            if not self._last_turn:
                return
            waiting = self._last_turn.values()
            named = (call for call in waiting if call.asked.name == result.tool) if result.tool else ()
            call = next(chain(named, waiting))
        self._last_turn.pop(call.number, None)
        self.settle(call, result.content, failed=result.failed)

    def match_totals(self, model: Any, calls: int | None, usage: Usage | None, cost: float | None) -> None:
        """Take the totals that the program kept for the whole run.

        What they hold beyond the known calls is shared evenly among the calls that have no figure of their own.
        """
        if (calls or 0) > _MOST_STATED_CALLS:
            raise ValueError(f"it states {calls:,} model calls; a run may state {_MOST_STATED_CALLS:,}")
        for _ in range((calls or 0) - len(self.models)):
            self.add_model_call(model)
        if usage:
            self._share_tokens(model, usage)
        if cost:
            self._share_cost(model, cost)

    def _share_tokens(self, model: Any, total: Usage) -> None:
        known = [call.usage for call in self.models if call.usage]
        left = [max(total[kind] - sum(usage[kind] for usage in known), 0) for kind in range(4)]  # type: ignore[operator,misc]
        if not (left[0] or left[1]):
            return
        sharing = [call for call in self.models if not call.usage] or [self.add_model_call(model)]
        for place, call in enumerate(sharing):
            sent, made, read, written = ((tokens + place) // len(sharing) for tokens in left)
            call.usage = Usage(sent, made, read, written)
            call.model = call.model or model

    def _share_cost(self, model: Any, total: float) -> None:
        left = total - sum(call.cost or 0 for call in self.models)
        if left < 1e-9:
            return
        sharing = [call for call in self.models if not call.cost] or self.models or [self.add_model_call(model)]
        for call in sharing:
            call.cost = (call.cost or 0) + left / len(sharing)

    def answered_spans(self) -> list[Span]:
        """The spans of the tool calls that have been answered since the last time. Their content is let go."""
        answered = [call for call in self._answered if self.tools.pop(call.number, None)]
        self._answered.clear()
        return [self._tool_span(call) for call in answered]

    def spans(self) -> Iterator[Span]:
        """The run's own span, and those of its calls that have not been given yet."""
        attributes: Json = {names.SESSION: self.session, UNSEEN_CALLS: self.has_unseen_calls or None}
        if self._first is None:
            attributes |= {names.KIND: names.RUN, UNTIMED: True}
        else:
            attributes[names.OPERATION] = "invoke_agent"
        yield Span(
            service=self.service,
            trace_id=self.trace_id,
            span_id=self._root_id,
            name=self.name,
            start=self._first or 0.0,
            duration=_STEP * (self._count + 1) if self._first is None else self._last - self._first,
            error=self.failure is not None,
            message=self.failure or "",
            attributes=present(attributes),
        )
        yield from map(self._model_span, self.models)
        yield from map(self._tool_span, self.tools.values())

    @property
    def has_calls(self) -> bool:
        """Whether any call was added."""
        return self._count > 0

    def _model_span(self, call: ModelCall) -> Span:
        model = label(call.model) if call.model else None
        attributes: Json = {names.OPERATION: "chat", names.REQUEST_MODEL: model or "unknown"}
        if call.usage or call.cost:
            attributes |= usage_attributes(call.usage, model, call.cost)
        is_settled = names.COST in attributes or len(attributes) == 2
        if self._first is None and is_settled and call.failure is None:  # it needs no translation
            attributes[names.KIND] = names.MODEL_CALL
        if call.usage == _FREE:  # translation would take its zeros for unknowns
            attributes |= {names.KIND: names.MODEL_CALL, names.COST: 0.0}
        if call.failure is None:
            call.reply.add_signs(attributes)
        return self._span(call, "chat", attributes)

    def _tool_span(self, call: ToolCall) -> Span:
        asked = call.asked
        attributes: Json = {names.OPERATION: "execute_tool", names.TOOL: asked.name, ARGUMENTS: asked.arguments}
        if call.result is not None:
            attributes[RESULT] = call.result
        else:
            attributes[UNENDED] = True
        if self._first is None:
            attributes[names.KIND] = names.TOOL_CALL
        return self._span(call, asked.name, attributes)

    def _span(self, call: Call, name: str, attributes: Json) -> Span:
        if self._first is None:
            attributes[UNTIMED] = True
            start = _STEP * call.number
        else:
            start = max(call.start, self._first)
        return Span(
            service=self.service,
            trace_id=self.trace_id,
            span_id=f"{call.number:016x}",
            parent_id=self._root_id,
            name=name,
            start=start,
            duration=max(0.0, call.end - start),
            error=call.failure is not None,
            message=call.failure or "",
            attributes=attributes,
        )


def spans_of(runs: Iterable[RecordedRun]) -> Iterator[Span]:
    """The spans of those runs that made a call. A session that was only opened, or only repeats another, is no run."""
    for run in runs:
        if run.has_calls:
            yield from run.spans()
