"""The tokens that a supervisor accepts, and replacing one without locking anybody out."""

import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from math import inf
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Final

from reknit.common.time import Clock
from reknit.protocol.roles import ROLES, Role, file_variable, listed_tokens, token_file, token_variable

_FRESH: Final = 1.0  # seconds for which the files are taken to be unchanged

_log = logging.getLogger("reknit.server")


class TokenError(Exception):
    """The tokens cannot be used. The message says what to change, and never holds a token."""


@dataclass(frozen=True, slots=True, repr=False)
class _Accepted:
    role: Role
    token: str
    until: float = inf


class Tokens:
    """The tokens that each role may use.

    Follows the files. While a role's cannot be used, its tokens stay as they were and `problem` says why.
    """

    def __init__(self, clock: Clock = time.time, roles: Sequence[Role] = ROLES) -> None:
        self.problem: str | None = None
        self._clock = clock
        self._lock = threading.Lock()
        self._variables = {role: os.environ.get(token_variable(role), "").strip() for role in roles}
        self._files = {role: token_file(role) for role in roles if not self._variables[role]}
        self._accepted: dict[str, _Accepted] = {}  # by fingerprint
        self._looked_at = clock()
        for role in roles:
            if (path := self._files.get(role)) and not os.environ.get(file_variable(role)):
                with _using(role, path):
                    _make(role, path)
            self._read(role)

    def __getitem__(self, role: Role) -> str:
        """The one to send."""
        self._follow(_FRESH)
        return next(one.token for one in self._accepted.values() if one.role == role)

    def role_of(self, token: str) -> Role | None:
        """The role of a token that is accepted now."""
        found = self._find(self.fingerprint(token))
        return found.role if found else None

    @staticmethod
    def fingerprint(token: str) -> str:
        """A token's digest. Tokens are looked up by this, so that the time of a look-up tells nothing."""
        return sha256(token.encode(errors="replace")).hexdigest()

    def knows(self, fingerprint: str) -> bool:
        """Whether the token with this fingerprint is accepted now."""
        return self._find(fingerprint) is not None

    def secrets(self) -> list[str]:
        """Every token, to be kept out of logs."""
        return [one.token for one in self._accepted.values()]

    def sources(self) -> list[str]:
        """The folders and variables that the tokens come from."""
        variables = [token_variable(role) for role, value in self._variables.items() if value]
        return [*dict.fromkeys(str(path.parent) for path in self._files.values()), *variables]

    def _find(self, fingerprint: str) -> _Accepted | None:
        self._follow(_FRESH if fingerprint in self._accepted else 0.0)  # a guard may have read a new token first
        found = self._accepted.get(fingerprint)
        return found if found and found.until > self._clock() else None

    def _follow(self, fresh: float) -> None:
        if abs(self._clock() - self._looked_at) < fresh:
            return
        with self._lock:
            self._looked_at = self._clock()
            before = self._accepted
            problem = None
            for role in self._files:
                try:
                    self._read(role)
                except TokenError as error:
                    problem = f"The {role} tokens stay as they were. {error}"
            if self._accepted != before:
                _log.info("The token files have changed, and were read again")
            if problem and problem != self.problem:
                _log.error("%s", problem)
            self.problem = problem

    def _read(self, role: Role) -> None:
        if path := self._files.get(role):
            source = str(path)
            found = _in_files(role, path)
        else:
            source = token_variable(role)
            found = [_Accepted(role, token) for token in listed_tokens(self._variables[role])]
        if not found or found[0].until != inf:
            raise TokenError(f"{source} is empty. Put a token there, or remove it and start again.")
        accepted = {key: one for key, one in self._accepted.items() if one.role != role}
        for one in found:
            if not re.fullmatch("[!-~]+", one.token):
                raise TokenError(f"The token in {source} must be printable ASCII without spaces, to fit a header.")
            other = accepted.setdefault(self.fingerprint(one.token), one).role
            if other != role:
                raise TokenError(f"The {role} token in {source} is also the {other} token. Give each role its own.")
        self._accepted = accepted


def load_tokens() -> Tokens:
    """Read each role's tokens from its variable, or else from its file, which the first start makes."""
    return Tokens()


def rotate(role: Role, overlap: float, now: float) -> Path:
    """Puts a new token in the role's file. None of its earlier ones is accepted after `overlap` seconds."""
    path = token_file(role)
    variable = token_variable(role)
    if os.environ.get(variable, "").strip():
        raise TokenError(
            f"The {role} token comes from {variable}, which a running process cannot be made to read again. "
            "Restart the supervisor with it set to NEW,OLD; give its users NEW; then take OLD away."
        )
    if not path.exists():
        raise TokenError(f"There is no {path}. Run this where `reknit serve` runs, as the same user.")
    retiring = ""
    for old in _in_files(role, path):
        end = min(old.until, now + overlap)
        if end > now:
            retiring += f"{old.token} {datetime.fromtimestamp(end, UTC).isoformat()}\n"
    with _using(role, path):
        # In this order, so that there is no moment at which the old token is in neither file.
        _replace(_retiring_file(path), retiring, path)
        _replace(path, _new(role), path)
    return path


def _retiring_file(path: Path) -> Path:
    """Earlier tokens, each with the end of its time. They are apart so that `$(cat FILE)` stays one token."""
    return path.with_name(f"{path.name}.retiring")


def _in_files(role: Role, path: Path) -> list[_Accepted]:
    with _using(role, path):
        found = [_Accepted(role, token) for token in listed_tokens(path.read_text(encoding="utf-8-sig"))]
    retiring = _retiring_file(path)
    with _using(role, retiring), suppress(FileNotFoundError):
        for line in listed_tokens(retiring.read_text(encoding="utf-8-sig")):
            token, _, until = line.partition(" ")
            found.append(_Accepted(role, token, datetime.fromisoformat(until).timestamp()))
    return found


@contextmanager
def _using(role: Role, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = f"Set {token_variable(role)}, or REKNIT_HOME to a folder."
        raise TokenError(f"Cannot use {path}: {error.strerror}. {advice}") from None
    except UnicodeError:
        raise TokenError(f"Cannot read {path}. Save it as UTF-8 text.") from None
    except ValueError:
        raise TokenError(f"Each line of {path} must be a token, a space and the time at which it ends.") from None


def _new(role: Role) -> str:
    return f"rk_{role}_{secrets.token_urlsafe(32)}\n"


@contextmanager
def _draft(path: Path, text: str) -> Iterator[str]:
    """A whole file beside this one, and its owner's alone."""
    with suppress(FileNotFoundError), NamedTemporaryFile("w", dir=path.parent) as draft:  # it may have been moved
        draft.write(text)
        draft.flush()
        os.fsync(draft.fileno())
        yield draft.name


def _make(role: Role, path: Path) -> None:
    if not path.exists():
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with _draft(path, _new(role)) as draft, suppress(FileExistsError):
            os.link(draft, path)  # loses to a supervisor that was first


def _replace(path: Path, text: str, like: Path) -> None:
    """Whoever could read `like` can read the new file, even after a rotation under sudo."""
    with _draft(path, text) as draft:
        former = like.stat()
        made = os.stat(draft)
        if (former.st_uid, former.st_gid) != (made.st_uid, made.st_gid):
            os.chown(draft, former.st_uid, former.st_gid)
        os.chmod(draft, former.st_mode)
        os.replace(draft, path)
