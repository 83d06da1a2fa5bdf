"""Why the gateway cannot start, and how it refuses a request."""

from collections.abc import Mapping
from typing import Final

import msgspec
from aiohttp import web

from reknit.formats.turns import CHAT_TURNS, GEMINI_TURNS, MESSAGES_TURNS, Turns
from reknit.guard.errors import BudgetExceeded, ReknitError

ERROR_HEADER: Final = "Reknit-Error"  # on each response that is the gateway's own: the error's code


class GatewayError(Exception):
    """The gateway cannot start. The message says what to change."""


class Refusal(Exception):
    """An error that the gateway itself answers with. Clients retry it only if its status is 500 or more."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = f"Reknit: {message}"

    @classmethod
    def of_stop(cls, stop: ReknitError) -> "Refusal":
        """The refusal for a call that the guard has stopped."""
        return cls(402 if isinstance(stop, BudgetExceeded) else 400, stop.reason, str(stop))

    def response(self, turns: Turns) -> web.Response:
        """The response, in the shape of the provider's own errors."""
        headers = {ERROR_HEADER: self.code}
        if self.status < 500:
            headers["X-Should-Retry"] = "false"
        body = msgspec.json.encode(turns.error(self.status, f"reknit_{self.code}", self.message))
        return web.Response(status=self.status, body=body, headers=headers, content_type="application/json")

    def event(self, turns: Turns) -> bytes:
        """The event that says so inside a stream."""
        return turns.error_event(self.status, f"reknit_{self.code}", self.message)


def likely_turns(headers: Mapping[str, str]) -> Turns:
    """The format that a client speaks, by its headers, for a request whose path does not say."""
    if "anthropic-version" in headers:
        return MESSAGES_TURNS
    return GEMINI_TURNS if "x-goog-api-key" in headers or "x-goog-api-client" in headers else CHAT_TURNS
