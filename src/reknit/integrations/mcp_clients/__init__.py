"""The clients of MCP servers: the SDK's own, FastMCP's, and the frameworks' wrappers that give a server its name."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "mcp",
    (
        PatchTarget("mcp.client.client", "mcp_clients.patches"),
        PatchTarget("fastmcp.client.client", "mcp_clients.patches"),
        PatchTarget("agents.mcp.server", "mcp_clients.patches", beside="agents.run_context"),
        PatchTarget("pydantic_ai.mcp", "mcp_clients.patches"),
    ),
    when_off="a failure to connect to an MCP server counts against no server",
)
PATCHES: Final = (PATCH,)
