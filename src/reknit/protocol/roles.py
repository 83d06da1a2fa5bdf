"""The four bearer tokens, and where they are looked for."""

import os
from pathlib import Path
from typing import Final, Literal

Role = Literal["agent", "webhook", "viewer", "operator"]
ROLES: Final[tuple[Role, ...]] = ("agent", "webhook", "viewer", "operator")
DEFAULT_PORT: Final = 7318


def token_variable(role: Role) -> str:
    """The name of the variable that holds a role's token."""
    return f"REKNIT_{role.upper()}_TOKEN"


def file_variable(role: Role) -> str:
    """The name of the variable that holds the path of a role's token file."""
    return f"{token_variable(role)}_FILE"


def listed_tokens(text: str) -> list[str]:
    """A variable or a file may hold several, between commas or on lines of their own. The first is the one to send."""
    return [token for part in text.replace(",", "\n").splitlines() if (token := part.strip())]


def home() -> Path:
    """The fixed per-user folder."""
    return Path(os.environ.get("REKNIT_HOME") or "~/.reknit").expanduser()


def token_file(role: Role) -> Path:
    """The file that holds a role's token."""
    return Path(os.environ.get(file_variable(role)) or home() / "tokens" / role).expanduser()
