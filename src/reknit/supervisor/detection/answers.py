"""Whether a run left off at a call for a tool, from its calls in whatever order they arrive."""

from dataclasses import dataclass
from math import inf

from reknit.evidence.attributes import is_embedding
from reknit.protocol import signs
from reknit.protocol.records import Span


@dataclass(slots=True)
class Answers:
    """A run's last answer, and the last tool call, inside which that answer may have been given."""

    first_tool_request: float = inf  # when a model first asked for a tool
    answer_start: float = -inf
    answer_end: float = -inf
    asked_for_tool: bool | None = None  # the last answer did; None if its finish reason was not read
    tool_start: float = -inf
    tool_end: float = -inf

    def add_model_call(self, span: Span) -> None:
        """Note a model call. One for embeddings is no answer."""
        finish = span.attributes.get(signs.FINISH)
        if finish is None and is_embedding(span):
            return
        end = span.start + span.duration
        if finish == signs.TOOL_CALLS:
            self.first_tool_request = min(self.first_tool_request, end)
        if end >= self.answer_end:
            self.answer_start = span.start
            self.answer_end = end
            self.asked_for_tool = None if finish is None else finish == signs.TOOL_CALLS

    def add_tool_call(self, span: Span) -> None:
        """Note a tool call."""
        end = span.start + span.duration
        if end >= self.tool_end:
            self.tool_start = span.start
            self.tool_end = end

    @property
    def ended_on_tool_call(self) -> bool | None:
        """Whether the agent's own last answer asked for a tool. None if that was not read.

        A model that the tool called, as to summarise its result, answered the tool and not the user.
        """
        if self.first_tool_request <= self.tool_start <= self.answer_start and self.answer_end <= self.tool_end:
            return True
        return self.asked_for_tool
