"""The headers that a client and the gateway both know."""

from typing import Final
from urllib.parse import quote

DEFAULT_GATEWAY_PORT: Final = 7319

TOKEN_HEADER: Final = "Reknit-Token"
SESSION_HEADER: Final = "Reknit-Session"
RUN_HEADER: Final = "Reknit-Run"
RUN_NAME_HEADER: Final = "Reknit-Run-Name"
GUARDED_HEADER: Final = "Reknit-Guarded"  # the guard in the agent reports this call, and applies its cures
# That guard charges the call to these shared budgets. Each holds its `scope_name`.
DAY_CHARGED_HEADER: Final = "Reknit-Day-Charged"
SESSION_CHARGED_HEADER: Final = "Reknit-Session-Charged"

KEY_HEADERS: Final = ("Authorization", "x-api-key", "api-key", "x-goog-api-key")  # where clients put an API key
PRIVATE_PREFIX: Final = "rk_exec_"  # of the token in the address of the gateway that `reknit exec` starts


def scope_name(service: str, environment: str) -> str:
    """A service in an environment, as a header holds it."""
    return "/".join(quote(part, safe="", errors="replace") for part in (service, environment))
