"""The name under which a failure to connect to an MCP server counts."""

import asyncio

import fastmcp
import mcp
import pytest
from agents.mcp import MCPServerStdio
from fastmcp.client.transports import StdioTransport
from pydantic_ai.mcp import MCPToolset

from reknit.protocol import signs

ARGUMENTS = ["-y", "@acme/shop-server", "--key", "marmalade"]


@pytest.mark.parametrize(
    ("client", "name"),
    [
        (lambda npx: mcp.Client(mcp.StdioServerParameters(command=npx, args=ARGUMENTS)), "shop-server"),
        (lambda npx: fastmcp.Client(StdioTransport(npx, ARGUMENTS)), "shop-server"),
        (lambda npx: MCPServerStdio({"command": npx, "args": ARGUMENTS}), "shop-server"),
        (lambda npx: MCPServerStdio({"command": npx}, name="shop"), "shop"),
        (lambda npx: MCPToolset(StdioTransport(npx, []), id="shop"), "shop"),
    ],
)
def test_a_server_has_its_given_name_or_else_its_programs(guarded, tmp_path, client, name):
    async def connect():
        async with client(str(tmp_path / "npx")):  # which is not there
            pass

    with pytest.raises(Exception, match="No such file"):
        asyncio.run(connect())
    assert [(span[signs.MCP_SERVER], span.failed) for span in guarded.flushed("tool")] == [(name, True)]
