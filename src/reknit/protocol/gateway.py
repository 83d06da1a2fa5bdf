"""The headers that a client and the gateway both know."""

from typing import Final

DEFAULT_GATEWAY_PORT: Final = 7319

TOKEN_HEADER: Final = "Reknit-Token"
SESSION_HEADER: Final = "Reknit-Session"
RUN_HEADER: Final = "Reknit-Run"
RUN_NAME_HEADER: Final = "Reknit-Run-Name"
GUARDED_HEADER: Final = "Reknit-Guarded"  # the guard in the agent reports this call, and applies its cures

KEY_HEADERS: Final = ("Authorization", "x-api-key", "api-key", "x-goog-api-key")  # where clients put an API key
PRIVATE_PREFIX: Final = "rk_exec_"  # of the token in the address of the gateway that `reknit exec` starts
