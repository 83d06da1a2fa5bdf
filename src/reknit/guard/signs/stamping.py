"""Put the signs on the spans of a guard's calls."""

from functools import partial
from typing import Any, Final

from reknit.formats import Body, WireFormat
from reknit.formats.answers import Answer
from reknit.guard.signs import answers, prompts
from reknit.guard.signs.results import sign_of_result
from reknit.guard.signs.switches import AnsweringModels
from reknit.guard.signs.templates import Caller
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names, signs

_MOST_TOOLS: Final = 1000


class SignStamper:
    """Stamps one guard's signs, and keeps what that has to learn from earlier calls."""

    def __init__(self) -> None:
        self.fingerprints = prompts.Fingerprints()
        self._models = AnsweringModels()
        self._tools_with_results: set[str] = set()

    def stamp_answer(self, span: LiveSpan, answer: Answer, format: WireFormat, body: Body, *, is_label: bool) -> None:
        """Stamp the finish reason and the sign of an answer to this request."""
        attributes = span.attributes
        if finish := answers.finish_reason(answer):
            attributes[signs.FINISH] = finish
        sign = answers.sign_of_answer(answer, is_label=is_label)
        rejected = span.error is not None  # by the client, which was parsing it into the caller's own type
        if sign == signs.OK and (rejected or answers.is_malformed(answer, format, body)):
            sign = signs.MALFORMED
        attributes[signs.ANSWER] = sign

    def stamp_switch(self, span: LiveSpan, asked: str, sent: str, answered: str) -> None:
        """Stamp whether the model that a call was switched to is the one that answered."""
        if answered and (sign := self._models.sign(asked, sent, answered)):
            span.attributes[signs.SWITCH] = sign

    def stamp_prompt(self, span: LiveSpan, format: WireFormat, asked: Body, sent: Body) -> None:
        """Have the fingerprints of what the agent `asked`, and the sizes of what was `sent`, added before export."""
        kept = prompts.snapshot(asked)
        span.later = partial(self._describe_prompt, format, kept, kept if sent is asked else prompts.snapshot(sent))

    def _describe_prompt(self, format: WireFormat, asked: Body, sent: Body, span: LiveSpan) -> dict[str, Any]:
        get = span.attributes.get
        run = str(get(names.RUN_ID))
        caller = Caller((get(names.RUN_NAME), get(names.AGENT)), get(names.SESSION) or run, run)
        parts = prompts.PromptParts(format, asked)
        sizes = prompts.sizes(parts if sent is asked else prompts.PromptParts(format, sent))
        return self.fingerprints.of(parts, caller) | sizes

    def sign_of_result(self, tool: str, result: object, *, read_only: bool) -> str:
        """The sign of a tool's result. None is empty only from a tool that reads, or that has given something else."""
        if result is None:
            return signs.EMPTY if read_only or tool in self._tools_with_results else signs.OK
        sign = sign_of_result(result)
        if sign == signs.OK and len(self._tools_with_results) < _MOST_TOOLS:
            self._tools_with_results.add(tool)
        return sign
