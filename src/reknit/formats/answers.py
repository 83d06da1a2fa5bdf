"""A model's answer in the same terms for every format, and no more of it than its signs need."""

from collections.abc import Mapping
from typing import Any, Final

from reknit.protocol import signs

KEPT_CHARACTERS: Final = 16_384
_MOST_CALLS: Final = 64

# Compatible servers pass on one another's words, so there is one table for all formats.
_FINISHES: Final = {
    word: finish
    for finish, words in {
        signs.STOP: "stop end_turn stop_sequence completed complete eos eos_token",
        signs.TOOL_CALLS: "tool_calls tool_call tool_use function_call",
        signs.LENGTH: "length max_tokens max_output_tokens model_length model_context_window_exceeded",
        signs.FILTERED: "content_filter content_filtered guardrail_intervened safety recitation blocklist "
        "prohibited_content spii image_safety",
        signs.REFUSED: "refusal",
    }.items()
    for word in words.split()
}


def finish_of(reason: object) -> str | None:
    """A provider's finish reason as one of `protocol.signs`; None if it gave none."""
    if not reason or not isinstance(reason, str):
        return None
    return _FINISHES.get(reason) or _FINISHES.get(reason.lower().replace("-", "_").rpartition(".")[2], signs.OTHER)


class Excerpt:
    """The start and the last character of a text that may come in pieces."""

    start = ""  # from its first character that is not blank
    last = ""  # that is not blank
    is_whole = True

    def add(self, piece: object) -> None:
        """Add the next piece. Anything but text is passed over."""
        if not isinstance(piece, str):
            return
        self.last = piece.rstrip()[-1:] or self.last
        if self.is_whole:
            joined = self.start + piece if self.start else piece.lstrip()
            self.start = joined[:KEPT_CHARACTERS]
            self.is_whole = len(joined) <= KEPT_CHARACTERS


class ToolUse:
    """A call of one of the request's functions. Its arguments come as JSON text, or already parsed."""

    id: str | None = None  # by which its result will name it
    name = ""
    parsed: Mapping[str, Any] | None = None

    def __init__(self) -> None:
        self.arguments = Excerpt()

    def add_arguments(self, given: object) -> None:
        """Add the arguments, or the next piece of their text."""
        if isinstance(given, dict):
            self.parsed = given
        else:
            self.arguments.add(given)


class Answer:
    """What a model said. Of several choices, it is the first."""

    id: str | None = None  # of the response, where a later request can name it
    finish: str | None = None
    another_choice_cut = False  # a later choice stopped at the cap
    filled_window = False  # it stopped because the context window was full
    refused = False  # the provider has flagged it so
    has_more = False  # than text and calls of functions: media, or the call of another kind of tool

    def __init__(self) -> None:
        self.text = Excerpt()
        self.calls: dict[object, ToolUse] = {}
        self.other_calls: list[ToolUse] = []  # of tools that the client runs, and that are not functions
        self.item_ids: list[str] = []  # by which a later request may stand for its parts
        self.places: dict[object, object] = {}  # by its index in a stream, the key of the call that is being written

    def call(self, key: object, name: object = None, id: object = None) -> ToolUse:
        """The call with this key, which is added if it is new."""
        call = self.calls.get(key) or ToolUse()
        if len(self.calls) < _MOST_CALLS:
            self.calls[key] = call
        if name and isinstance(name, str):
            call.name = name
        if id and isinstance(id, str):
            call.id = id
        return call

    def add_other_call(self, id: object, name: object, given: object) -> None:
        """Add the call of another kind of tool, with whatever it was given."""
        self.has_more = True
        if isinstance(id, str) and len(self.other_calls) < _MOST_CALLS:
            call = ToolUse()
            call.id = id
            call.name = str(name)
            call.add_arguments(given)
            self.other_calls.append(call)

    def awaited_calls(self) -> list[ToolUse]:
        """The calls whose results the model waits for."""
        return [*self.calls.values(), *self.other_calls]

    def note_finish(self, reason: object) -> None:
        """Keep the provider's finish reason, if this is one."""
        self.finish = finish_of(reason) or self.finish
        if reason == "model_context_window_exceeded":
            self.filled_window = True
