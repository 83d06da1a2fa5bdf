"""The supervisor's four tokens."""

import os
import secrets
from contextlib import suppress
from hmac import compare_digest
from pathlib import Path
from tempfile import NamedTemporaryFile

from reknit.core.roles import ROLES, Role, token_file, token_variable


class TokenError(Exception):
    """The message says what to change, and never holds a token."""


class Tokens:
    def __init__(self, by_role: dict[Role, str]) -> None:
        self._by_role = by_role
        self._encoded = [(token.encode(), role) for role, token in by_role.items()]

    def __getitem__(self, role: Role) -> str:
        return self._by_role[role]

    def role_of(self, token: str) -> Role | None:
        given = token.encode(errors="replace")
        return next((role for known, role in self._encoded if compare_digest(known, given)), None)


def load_tokens() -> Tokens:
    """Each from its variable, or else from its file, which the first start makes."""
    found: dict[Role, str] = {}
    for role in ROLES:
        variable = token_variable(role)
        token = os.environ.get(variable, "").strip()
        source = variable if token else str(token_file(role))
        try:
            token = token or _read_or_make(token_file(role))
        except (OSError, UnicodeError) as error:
            raise TokenError(f"Cannot use {source}: {error}. Set {variable}, or REKNIT_HOME to a folder.") from None
        if not token:
            raise TokenError(f"{source} is empty. Delete it, and the next start makes a new token.")
        if not all("!" <= character <= "~" for character in token):
            raise TokenError(f"The token in {source} must be printable ASCII without spaces, to fit in a header.")
        if other := next((other for other in found if found[other] == token), None):
            raise TokenError(f"The {role} token in {source} is also the {other} token. Give each role its own.")
        found[role] = token
    return Tokens(found)


def _read_or_make(path: Path) -> str:
    if not path.exists():
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        # A temporary file is its owner's alone. Linking it shows it whole, and loses to a supervisor that was first.
        with NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(f"rk_{path.name}_{secrets.token_urlsafe(32)}\n")
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    return path.read_text(encoding="utf-8").strip()
