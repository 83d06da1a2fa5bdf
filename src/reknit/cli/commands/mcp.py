"""`reknit mcp`"""

from typing import Any

from reknit.cli.common import Url, connected, fail


def mcp(url: Url = None) -> None:
    """Serve the supervisor's read-only tools to an MCP client, over standard input and output."""
    import asyncio

    from reknit.client.api import ApiError
    from reknit.replies import ToolDescription, ToolResult

    try:
        from mcp import MCPError, stdio_server, types

        from reknit.explain.mcp import mcp_server
    except ImportError:
        from reknit.explain.toolbox import NO_EXTRA

        fail(NO_EXTRA)

    with connected(url) as api:

        async def listing() -> list[ToolDescription]:
            try:
                return await asyncio.to_thread(api.tools)
            except ApiError as error:
                raise MCPError(types.INTERNAL_ERROR, str(error)) from None

        async def calling(name: str, arguments: dict[str, Any]) -> ToolResult:
            try:
                return await asyncio.to_thread(api.call_tool, name, arguments)
            except ApiError as error:
                return ToolResult(str(error), failed=True)

        async def serve() -> None:
            server = mcp_server(listing, calling)
            async with stdio_server() as (reading, writing):
                await server.run(reading, writing, server.create_initialization_options())

        asyncio.run(serve())
