"""What routes know of the process that serves them. A route asks for it as `process: ThisProcess`."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Annotated, Final

from fastapi import Depends, Request
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from reknit.server.runtime.reloading import Reloader
from reknit.store.database import Database
from reknit.store.tables.state import memory

_PROBE_TIMEOUT_SECONDS: Final = 2.0


class DatabaseProbe:
    """Whether the database answers. Its one thread is its own, so that neither overload nor a hang uses up others."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = ThreadPoolExecutor(1, "reknit-database-probe")
        self._asking: asyncio.Future[bool] | None = None

    async def answers(self) -> bool:
        """Whether a query is answered within the timeout."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.wrap_future(self._thread.submit(self._ask))
        done, _ = await asyncio.wait([self._asking], timeout=_PROBE_TIMEOUT_SECONDS)
        return any(asked.result() for asked in done)

    def _ask(self) -> bool:
        try:
            with self._database.read() as connection:
                connection.execute(select(memory.c.key).limit(1)).all()
        except SQLAlchemyError:
            return False
        return True


@dataclass(slots=True, kw_only=True)
class ServerProcess:
    """The parts of the serving process that routes use."""

    reloader: Reloader
    database_probe: DatabaseProbe
    stopping: Callable[[], bool]
    # Given the address that a request came in on, one that a child process can reach with no certificate.
    plain_url: Callable[[tuple[str, int]], Awaitable[str]]
    responses: Counter[tuple[str, int]] = field(default_factory=Counter)  # by route and status


class ResponseCounter:
    """Counts responses by their route's pattern, never its path, so that callers cannot add to the labels."""

    def __init__(self, app: ASGIApp, responses: Counter[tuple[str, int]]) -> None:
        self._app = app
        self._responses = responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on, and count its response."""

        def counted(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                self._responses[getattr(scope.get("route"), "path", "other"), message["status"]] += 1
            return send(message)

        await self._app(scope, receive, counted)


async def _process_of(request: Request) -> ServerProcess:
    process: ServerProcess = request.app.state.process
    return process


ThisProcess = Annotated[ServerProcess, Depends(_process_of)]
