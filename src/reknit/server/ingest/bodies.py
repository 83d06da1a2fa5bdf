"""Limits on the size of a request."""

from collections.abc import Callable
from typing import Final

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reknit.server.ingest.intake import MAX_BODY

MAX_API_BODY: Final = 4 * 2**20


class BodyLimit:
    """Reading a body past its limit raises 413, before any of it is read if its length was declared."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on, with its body limited."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limit = MAX_BODY if scope["path"].startswith("/v1/") else MAX_API_BODY
        declared = next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
        seen = 0

        async def limited() -> Message:
            nonlocal seen
            if declared <= limit:
                message = await receive()
                seen += len(message.get("body", b""))
                if seen <= limit:
                    return message
            raise HTTPException(413, f"The body is larger than {limit // 2**20} MiB; send less at a time.")

        return await self._app(scope, limited, send)


async def read_body(request: Request, reserve: Callable[[int], None] = lambda size: None) -> bytes:
    """A request's body. `reserve` is given the size of each piece as it comes."""
    pieces = []
    try:
        async for piece in request.stream():
            reserve(len(piece))
            pieces.append(piece)
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    return b"".join(pieces)
