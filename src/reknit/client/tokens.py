"""Which token to send to a supervisor."""

import os
from ipaddress import ip_address
from typing import Final
from urllib.parse import urlsplit

from reknit.core.roles import Role, token_file, token_variable

USER_HEADER: Final = "Reknit-User"  # beside a token: who is using it, percent-encoded


def find_token(role: Role, url: str) -> str | None:
    """The role's variable, or else its file. The file is the local supervisor's, so it goes only to loopback."""
    if token := os.environ.get(token_variable(role), "").strip():
        return token
    if not is_loopback(url):
        return None
    try:
        return token_file(role).read_text(encoding="utf-8").strip() or None
    except (OSError, RuntimeError, UnicodeError):  # RuntimeError: a user with no home folder
        return None


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
