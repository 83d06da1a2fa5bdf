"""Who is signed in. Nothing here is stored, so a restart signs everyone out."""

import secrets
import threading
import time
from dataclasses import dataclass
from hashlib import sha256
from typing import Final

from reknit.core.time import Clock
from reknit.server.auth import Caller

LINK_SECONDS: Final = 15 * 60
SESSION_SECONDS: Final = 7 * 86400
_MOST: Final = 5000  # for each role, so that viewers cannot crowd an operator out


@dataclass(frozen=True, slots=True)
class Session:
    caller: Caller
    csrf: str
    expires_at: float

    @property
    def can_act(self) -> bool:
        return self.caller.role == "operator"


class Passes:
    """Random secrets, each of which stands for a person for a time."""

    def __init__(self, seconds: float, clock: Clock) -> None:
        self._seconds, self._clock = seconds, clock
        self._held: dict[bytes, Session] = {}  # by digest, so that the time of a look-up tells nothing
        self._lock = threading.Lock()

    def issue(self, caller: Caller) -> str:
        secret = secrets.token_urlsafe(24)
        with self._lock:
            peers = [key for key, session in self._held.items() if session.caller.role == caller.role]
            if len(peers) >= _MOST:
                del self._held[peers[0]]
            self._held[_digest(secret)] = Session(caller, secrets.token_urlsafe(24), self._clock() + self._seconds)
        return secret

    def find(self, secret: str) -> Session | None:
        return self._if_current(self._held.get(_digest(secret)))

    def take(self, secret: str) -> Session | None:
        """The secret is then worth nothing."""
        with self._lock:
            return self._if_current(self._held.pop(_digest(secret), None))

    def _if_current(self, session: Session | None) -> Session | None:
        return session if session and session.expires_at > self._clock() else None


class Sessions:
    def __init__(self, clock: Clock = time.time) -> None:
        self.links = Passes(LINK_SECONDS, clock)
        self.cookies = Passes(SESSION_SECONDS, clock)


def _digest(secret: str) -> bytes:
    return sha256(secret.encode(errors="replace")).digest()
