"""What came of each form that was sent, so that a repeat does nothing and a mistake returns to its form.

It is stored, since the two halves of a double click may reach different replicas.
"""

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Final

import msgspec
from fastapi import HTTPException
from starlette.concurrency import run_in_threadpool

from reknit.common.time import Clock
from reknit.server.console.sessions import ConsoleSession
from reknit.store.console_sessions import ConsoleSessionStore
from reknit.store.database import as_text

TOKEN_FIELD: Final = "submission"  # new each time that a form is shown
MISTAKE_PARAMETER: Final = "mistake"
_KEPT_SECONDS: Final = 3600
_MOST: Final = 500  # for each role
_LONGEST_FIELD: Final = 100_000  # characters that are given back
_POLL_SECONDS: Final = 0.05
_POLLS: Final = 600


@dataclass(frozen=True, slots=True, kw_only=True)
class Submission:
    """One sending of a form, and its outcome."""

    location: str | None = None  # where it led; None while its action is under way
    problem: str | None = None  # why it was refused
    typed: Mapping[str, str] = field(default_factory=dict)  # of one that was refused


def new_token() -> str:
    """A token for one showing of a form."""
    return secrets.token_urlsafe(12)


def submission_id(path: str, fields: Mapping[str, str]) -> str:
    """What a form has in common with its repeat, and with no other. Its token is among the fields."""
    return sha256(ascii((path, sorted(fields.items()))).encode()).hexdigest()[:24]


def refused(location: str, problem: str, fields: Mapping[str, str]) -> Submission:
    """The outcome of a form that was refused, with what a person typed into it."""
    typed = {_storable(name): _storable(text) for name, text in fields.items() if name not in ("csrf", TOKEN_FIELD)}
    return Submission(location=location, problem=_storable(problem), typed=typed)


class Submissions:
    """One session's submissions of the last hour."""

    def __init__(self, store: ConsoleSessionStore, session: ConsoleSession, clock: Clock) -> None:
        self._store = store
        self._session = session
        self._clock = clock

    def find(self, id: str) -> Submission | None:
        """The submission with this id, if it is this session's."""
        record = self._store.find(self._digest(id), self._clock())
        return msgspec.json.decode(record, type=Submission) if record else None

    async def begin(self, id: str) -> str | None:
        """Claim a submission. None for its first sending; for a repeat, where the first led, once that is known."""
        for _ in range(_POLLS):
            earlier = await run_in_threadpool(self._claim, id)
            if earlier is None:
                return None
            if earlier.location:
                return earlier.location
            await asyncio.sleep(_POLL_SECONDS)
        raise HTTPException(409, "This was sent already, and has not finished. Look at what it did before you go on.")

    def finish(self, id: str, outcome: Submission) -> None:
        """Store a submission's outcome."""
        self._store.change(self._digest(id), as_text(outcome))

    def abandon(self, id: str) -> None:
        """Forget a submission that has no outcome, so that it can be sent again."""
        self._store.remove(self._digest(id))

    def _claim(self, id: str) -> Submission | None:
        kind = f"submission {self._session.caller.role}"
        expires_at = self._clock() + _KEPT_SECONDS
        record = self._store.claim(self._digest(id), kind, as_text(Submission()), expires_at=expires_at, most=_MOST)
        return msgspec.json.decode(record, type=Submission) if record else None

    def _digest(self, id: str) -> str:
        return sha256(f"submission {self._session.csrf} {id}".encode(errors="replace")).hexdigest()


def _storable(text: str) -> str:
    return text[:_LONGEST_FIELD].encode(errors="replace").decode()
