"""Who is signed in. It is stored, so any replica knows, and it ends with the token that it began with."""

import secrets
from dataclasses import dataclass
from hashlib import sha256
from typing import Final

import msgspec

from reknit.common.time import Clock
from reknit.config.tokens import Tokens
from reknit.server.auth import Caller
from reknit.store.console_sessions import ConsoleSessionStore

LINK_SECONDS: Final = 15 * 60
SESSION_SECONDS: Final = 7 * 86400
_MOST: Final = 5000  # for each role, so that viewers cannot crowd an operator out


@dataclass(frozen=True, slots=True)
class Session:
    caller: Caller
    csrf: str

    @property
    def can_act(self) -> bool:
        return self.caller.role == "operator"


class Passes:
    """Random secrets, each of which stands for a person for a time."""

    def __init__(self, kind: str, seconds: float, store: ConsoleSessionStore, tokens: Tokens, clock: Clock) -> None:
        self._kind = kind
        self._seconds = seconds
        self._store = store
        self._tokens = tokens
        self._clock = clock

    def issue(self, caller: Caller) -> str:
        secret = secrets.token_urlsafe(24)
        record = msgspec.json.encode(Session(caller, secrets.token_urlsafe(24))).decode()
        expires_at = self._clock() + self._seconds
        self._store.add(self._digest(secret), f"{self._kind} {caller.role}", record, expires_at=expires_at, most=_MOST)
        return secret

    def find(self, secret: str) -> Session | None:
        record = secret and self._store.find(self._digest(secret), self._clock())
        session = msgspec.json.decode(record, type=Session) if record else None
        return session if session and self._tokens.knows(session.caller.token) else None

    def take(self, secret: str) -> Session | None:
        """The secret is then worth nothing."""
        session = self.find(secret)
        return session if session and self._store.remove(self._digest(secret)) else None

    def _digest(self, secret: str) -> str:
        """Neither the database nor the time of a look-up gives a secret away."""
        return sha256(f"{self._kind} {secret}".encode(errors="replace")).hexdigest()


class ConsoleSessions:
    def __init__(self, store: ConsoleSessionStore, tokens: Tokens, clock: Clock) -> None:
        self.links = Passes("link", LINK_SECONDS, store, tokens, clock)
        self.cookies = Passes("cookie", SESSION_SECONDS, store, tokens, clock)
