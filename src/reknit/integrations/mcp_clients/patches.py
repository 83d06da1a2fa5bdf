"""Record each attempt to connect to an MCP server, which may come before any run begins."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from pathlib import PurePath
from types import ModuleType
from typing import Any, Final
from urllib.parse import urlsplit

from reknit.guard.active import active_guard
from reknit.guard.tool_calls.connections import McpConnection
from reknit.integrations.mcp_clients import PATCH

_RUNNERS: Final = ("python", "node", "npx", "uv", "bun", "deno")  # their first argument names the server

# The outermost client's attempt. A framework connects through one of the other clients.
_connecting: ContextVar[McpConnection | None] = ContextVar("reknit_connecting", default=None)


def patch(module: ModuleType) -> None:
    """Patch the method with which the module's client connects."""
    kind, method, name_of = _CLIENTS[module.__name__]
    client = getattr(module, kind)
    setattr(client, method, _recorded(getattr(client, method), name_of))


def _recorded(connect: Callable[..., Any], name_of: Callable[[Any], str | None]) -> Callable[..., Any]:
    @wraps(connect)
    async def recorded(self: Any, *args: Any, **kwargs: Any) -> Any:
        attempt = _begin(self, name_of)
        if attempt is None:
            return await connect(self, *args, **kwargs)
        _connecting.set(attempt)
        try:
            connected = await connect(self, *args, **kwargs)
        except BaseException as error:
            attempt.fail(error)
            raise
        attempt.end()
        return connected

    return recorded


def _begin(client: Any, name_of: Callable[[Any], str | None]) -> McpConnection | None:
    outer = _connecting.get()
    if not PATCH.active() or (outer is not None and not outer.ended):
        return None
    guard = active_guard()
    try:
        name = name_of(client)
    except Exception as error:
        guard.fault("naming an MCP server", error)
        return None
    return None if name is None else McpConnection(guard, name)


def _address(server: Any) -> str | None:
    """A server's host or program, from its URL, transport or parameters. The rest of either may hold a key."""
    url = server if isinstance(server, str) else getattr(server, "url", None)
    if url is not None:
        return urlsplit(str(url)).netloc.rpartition("@")[2]
    if not isinstance(getattr(server, "command", None), str):
        return None  # it is in this process, or behind a transport that does not say where
    program = PurePath(server.command).name
    if not program.startswith(_RUNNERS):
        return program
    words = [word for word in (server.args or ())[:2] if not word.startswith("-") and word != "run"]
    return PurePath(words[0]).name if words and "://" not in words[0] else program


def _of_sdk_client(client: Any) -> str | None:
    return _address(client.server)


def _of_fastmcp_client(client: Any) -> str | None:
    """Entering one that is connected only counts a reference."""
    return None if client.is_connected() else _address(client.transport)


def _of_agents_server(server: Any) -> str | None:
    """The name that the SDK makes up has the whole URL in it."""
    made_up, _, address = server.name.partition(": ")
    if made_up in ("sse", "streamable_http"):
        return _address(address)
    return _address(server.params) if made_up == "stdio" else str(server.name)


def _of_toolset(toolset: Any) -> str | None:
    return toolset._explicit_id or _of_fastmcp_client(toolset.client)


# By module: the client's class, its method that connects, and how to name its server.
_CLIENTS: Final[dict[str, tuple[str, str, Callable[[Any], str | None]]]] = {
    "mcp.client.client": ("Client", "__aenter__", _of_sdk_client),
    "fastmcp.client.client": ("Client", "_connect", _of_fastmcp_client),
    "agents.mcp.server": ("_MCPServerWithClientSession", "_connect", _of_agents_server),
    "pydantic_ai.mcp": ("MCPToolset", "_open_session", _of_toolset),
}
