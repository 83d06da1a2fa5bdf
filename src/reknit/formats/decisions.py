"""OpenAI's decisions: answers to fixed questions about an input."""

from typing import Any, Final

from reknit.formats.answers import Answer
from reknit.formats.base import WireRequest
from reknit.formats.members import members_of
from reknit.formats.registry import register
from reknit.formats.responses import ResponsesFormat
from reknit.formats.usage import Usage


class DecisionsFormat(ResponsesFormat):
    """The format of `/decisions`, whose input is written as that of `/responses` is."""

    name = "decisions"
    answer_key = "answers"
    prompt_keys = ("input", "questions")
    usage_marks = ()
    writes_text = False
    price_list = "openai-decisions"

    def serves(self, path: str) -> bool:
        """Whether the path ends in `/decisions`."""
        return path.endswith("/decisions")

    def cap_names(self, request: WireRequest) -> tuple[str, ...]:
        """None, as this API has no cap."""
        return ()

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage. Its output is not billed, so it is whole without that."""
        members = members_of(counts)
        return super().read_usage({**members, "output_tokens": members.get("output_tokens") or 0})

    def read_answer(self, response: Any) -> Answer | None:
        """An answer with no text, which is a refusal if every question was refused."""
        decisions = members_of(response).get("answers")
        if not isinstance(decisions, list):
            return None
        answer = Answer()
        answer.has_more = bool(decisions)
        answer.refused = {members_of(decision).get("type") for decision in decisions} == {"refusal"}
        return answer


DECISIONS: Final = register(DecisionsFormat())
