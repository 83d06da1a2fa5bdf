"""Who may call what. A route takes `caller: Operator`, or a router has `dependencies=[VIEWER]`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Final
from urllib.parse import unquote

from fastapi import Depends, Header, HTTPException, Request
from fastapi.security import HTTPBearer

from reknit.config.tokens import Tokens
from reknit.protocol.roles import Role
from reknit.protocol.tokens import USER_HEADER

_MAX_NAME: Final = 64
_SCHEME: Final = HTTPBearer(auto_error=False, scheme_name="token")  # puts the Authorize button on the OpenAPI page
SECURITY: Final[list[dict[str, list[str]]]] = [{"token": []}]  # the same, for a route that calls `authorise` itself


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request."""

    role: Role
    name: str  # as the caller gave it, or else the role; only the token is checked
    token: str = ""  # its fingerprint, so that what rests on a token ends with it


def authorise(tokens: Tokens, authorization: str | None, *allowed: Role) -> Role:
    """The role of an Authorization header's token. Raises 401 if it has none, and 403 if it is another."""
    scheme, _, token = (authorization or "").partition(" ")
    role = tokens.role_of(token.strip()) if scheme.lower() == "bearer" else None
    if role is None:
        problem = "The token is not one of this supervisor's" if token else "No token was sent"
        detail = f"{problem}; this needs the header 'Authorization: Bearer <{allowed[0]} token>'."
        raise HTTPException(401, detail, headers={"WWW-Authenticate": "Bearer"})
    if role not in allowed:
        raise HTTPException(403, f"This needs the {' or '.join(allowed)} token, and the {role} token was sent.")
    return role


def _requires(*allowed: Role) -> Callable[..., Awaitable[Caller]]:
    async def caller(
        request: Request,
        _: Annotated[object, Depends(_SCHEME)],
        user: Annotated[str, Header(alias=USER_HEADER, description="Your name, for the record of actions.")] = "",
    ) -> Caller:
        authorization = request.headers.get("authorization", "")
        role = authorise(request.app.state.services.tokens, authorization, *allowed)
        name = "".join(filter(str.isprintable, unquote(user))).strip()[:_MAX_NAME]
        return Caller(role, name or role, Tokens.fingerprint(authorization.partition(" ")[2].strip()))

    return caller


AGENT: Final = Depends(_requires("agent"))
WEBHOOK: Final = Depends(_requires("webhook"))
VIEWER: Final = Depends(_requires("viewer", "operator"))
OPERATOR: Final = Depends(_requires("operator"))

Agent = Annotated[Caller, AGENT]
Webhook = Annotated[Caller, WEBHOOK]
Viewer = Annotated[Caller, VIEWER]
Operator = Annotated[Caller, OPERATOR]
