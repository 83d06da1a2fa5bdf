"""Requests and replies in OpenAI's chat format, for the simulated providers."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from reknit.demo.harness.serving import Reply


@dataclass(frozen=True, slots=True)
class ChatMessage:
    """One message of a request."""

    role: str
    content: str | None = None


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """The parts of a chat request that a simulated provider reads."""

    model: str
    messages: tuple[ChatMessage, ...]
    tools: tuple[Any, ...] = ()

    def text_of(self, *roles: str) -> str:
        """The text of the messages with these roles."""
        return "\n".join(turn.content or "" for turn in self.messages if turn.role in roles)


def completion(model: str, message: dict[str, Any], prompt_tokens: int, completion_tokens: int) -> Reply:
    """A model's answer, in OpenAI's format."""
    reason = "tool_calls" if "tool_calls" in message else "stop"
    tokens = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return 200, {
        "id": f"simulated-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "system_fingerprint": "simulated",
        "choices": [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}],
        "usage": {**tokens, "total_tokens": prompt_tokens + completion_tokens},
    }
