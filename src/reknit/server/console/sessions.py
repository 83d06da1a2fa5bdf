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
class ConsoleSession:
    """A signed-in person, and the token that their forms must carry."""

    caller: Caller
    csrf: str

    @property
    def can_act(self) -> bool:
        """Whether they are an operator."""
        return self.caller.role == "operator"


class SessionSecrets:
    """Random secrets, each of which stands for a person for a time."""

    def __init__(self, kind: str, seconds: float, store: ConsoleSessionStore, tokens: Tokens, clock: Clock) -> None:
        self._kind = kind
        self._seconds = seconds
        self._store = store
        self._tokens = tokens
        self._clock = clock

    def issue(self, caller: Caller) -> str:
        """A new secret for this caller."""
        secret = secrets.token_urlsafe(24)
        record = msgspec.json.encode(ConsoleSession(caller, secrets.token_urlsafe(24))).decode()
        expires_at = self._clock() + self._seconds
        self._store.add(self._digest(secret), f"{self._kind} {caller.role}", record, expires_at=expires_at, most=_MOST)
        return secret

    def find(self, secret: str) -> ConsoleSession | None:
        """The session of a secret, while both it and its token are valid."""
        record = secret and self._store.find(self._digest(secret), self._clock())
        session = msgspec.json.decode(record, type=ConsoleSession) if record else None
        return session if session and self._tokens.knows(session.caller.token) else None

    def take(self, secret: str) -> ConsoleSession | None:
        """The session of a secret, which is then worth nothing."""
        session = self.find(secret)
        return session if session and self._store.remove(self._digest(secret)) else None

    def _digest(self, secret: str) -> str:
        """Neither the database nor the time of a look-up gives a secret away."""
        return sha256(f"{self._kind} {secret}".encode(errors="replace")).hexdigest()


class ConsoleSessions:
    """The secrets of sign-in links and of cookies."""

    def __init__(self, store: ConsoleSessionStore, tokens: Tokens, clock: Clock) -> None:
        self.links = SessionSecrets("link", LINK_SECONDS, store, tokens, clock)
        self.cookies = SessionSecrets("cookie", SESSION_SECONDS, store, tokens, clock)
