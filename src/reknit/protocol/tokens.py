"""Which token to send to a supervisor."""

import os
from contextlib import suppress
from ipaddress import ip_address
from typing import Final
from urllib.parse import urlsplit

from reknit.protocol.roles import Role, file_variable, listed_tokens, token_file, token_variable

USER_HEADER: Final = "Reknit-User"  # beside a token: who is using it, percent-encoded


def find_token(role: Role, url: str) -> str | None:
    """The role's variable, or else its file. The usual file is the local supervisor's, so it goes only to loopback."""
    text = os.environ.get(token_variable(role), "").strip()
    if not text and (os.environ.get(file_variable(role)) or is_loopback(url)):
        with suppress(OSError, RuntimeError, UnicodeError):  # RuntimeError: a user with no home folder
            text = token_file(role).read_text(encoding="utf-8-sig")
    return next(iter(listed_tokens(text)), None)


def is_loopback(url: str) -> bool:
    """Whether the address is on this machine."""
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
