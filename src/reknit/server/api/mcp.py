"""MCP over HTTP, for viewers. It keeps no sessions."""

import asyncio
from importlib import import_module
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.types import Receive, Scope, Send

from reknit.explain.toolbox import NO_EXTRA
from reknit.replies import ToolDescription, ToolResult
from reknit.server.api.explain import call_tool, list_tools
from reknit.server.auth import VIEWER
from reknit.server.console.access import host_name, is_own_name
from reknit.server.services import Running, Services

router = APIRouter(tags=["Explain"], dependencies=[VIEWER])


@router.post("/mcp")
async def serve_mcp(request: Request, services: Running) -> Response:
    """The read-only tools, by the Model Context Protocol's streamable HTTP."""
    if not _is_own_origin(request):
        raise HTTPException(403, "This request was sent from another site. Add its name to console.hosts to allow it.")
    try:
        await asyncio.to_thread(import_module, "reknit.explain.mcp")  # it is slow to load
    except ImportError:
        raise HTTPException(501, NO_EXTRA) from None
    return _Exchange(services)


def _is_own_origin(request: Request) -> bool:
    """MCP requires this check of browsers, which alone send an Origin."""
    origin = request.headers.get("origin")
    if origin is None:
        return True
    name = host_name(origin)
    is_here = origin.partition("://")[2] == request.headers.get("host")
    return name in request.app.state.console.hosts or (is_here and is_own_name(request, name))


class _Exchange(Response):
    """Hands the request, its body still unread, to the MCP library."""

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        from reknit.explain.mcp import mcp_server

        manager = StreamableHTTPSessionManager(mcp_server(self._list, self._call), json_response=True, stateless=True)
        async with manager.run():
            await manager.handle_request(scope, receive, send)

    async def _list(self) -> list[ToolDescription]:
        return list_tools(self._services)

    async def _call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return await call_tool(self._services, name, arguments)
