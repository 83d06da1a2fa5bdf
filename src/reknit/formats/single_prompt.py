"""The base of the formats whose request is one input, with no conversation and no tools."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from reknit.formats.answers import Answer
from reknit.formats.base import Body, Speaker, WireFormat


class SinglePromptFormat(WireFormat):
    """A format with nothing to trim, to add a note to, or to take fingerprints of."""

    usage_marks: tuple[str, ...] = ()

    def hosted_tools(self, body: Body) -> list[str]:
        """None."""
        return []

    def is_media(self, part: dict[str, Any]) -> bool:
        """No part is."""
        return False

    def history(self, body: Body) -> Any:
        """None."""
        return None

    def messages(self, body: Body) -> list[Any]:
        """None."""
        return []

    def with_messages(self, body: Body, messages: list[Any]) -> Body:
        """The same body."""
        return body

    def speaker(self, message: Any) -> Speaker:
        """The user."""
        return "user"

    def edit_texts(self, message: Any, edit: Callable[[str], str]) -> Any:
        """The edited text."""
        return edit(message)

    def with_note(self, body: Body, note: str) -> Body:
        """The same body. The guard keeps its notes for a conversation."""
        return body

    def read_answer(self, response: Any) -> Answer | None:
        """None."""
        return None

    def answer_schema(self, body: Body) -> Mapping[str, Any] | None:
        """None."""
        return None

    def tool_schema(self, body: Body, name: str) -> Mapping[str, Any] | None:
        """An unknown schema."""
        return {}

    def system_prompt(self, body: Body) -> str:
        """No text."""
        return ""

    def tool_definitions(self, body: Body) -> Sequence[Any]:
        """None."""
        return []

    def settings(self, body: Body) -> Mapping[str, Any]:
        """None."""
        return {}

    def tool_results(self, messages: list[Any]) -> Iterator[tuple[str, Any]]:
        """None."""
        return iter(())
