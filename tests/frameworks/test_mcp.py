"""Tools of a real MCP server, over HTTP on loopback."""

import asyncio
import socket
import threading

import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, TextContent

import reknit
from reknit.protocol import names, signs
from testkit.helpers import eventually
from tests.frameworks.drivers import ADAPTERS, DRIVERS
from tests.frameworks.scripted import call, results
from tests.guard.fakes import lease

WITH_MCP = [name for name, driver in (DRIVERS | ADAPTERS).items() if driver.has_mcp]
pytestmark = pytest.mark.parametrize("framework", WITH_MCP, indirect=True)


@pytest.fixture(scope="module")
def shop():
    mcp = MCPServer("shop", log_level="ERROR")

    @mcp.tool()
    def stock(item: str) -> CallToolResult:
        """Count an item."""
        said = "The database is down." if item == "broken" else "None left."
        return CallToolResult(content=[TextContent(text=said)], is_error=item == "broken")

    server = uvicorn.Server(uvicorn.Config(mcp.streamable_http_app(), log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server.should_exit = True
        thread.join()


@pytest.mark.filterwarnings("error:Accessing `CallToolResult.isError`")
def test_a_result_with_is_error_is_a_failure(guarded, framework, model, shop):
    model.script([call("stock", item="pens")], [call("stock", item="broken")])
    assert asyncio.run(framework().with_mcp(shop)) == "Done."
    assert "The database is down." in results(model.requests[-1])[1]
    [connection] = [span for span in guarded.flushed("tool") if signs.MCP_SERVER in span]
    assert (connection[signs.MCP_SERVER], connection.failed) == (shop.split("/")[2], False)
    calls = [span for span in guarded.spans("tool") if span is not connection]
    found = [(span[names.TOOL], span[names.AGENT], span.failed, names.BLAMELESS in span) for span in calls]
    assert found == [("stock", "clerk", False, False), ("stock", "clerk", True, False)]
    assert not any(b"database" in body for body in guarded.bodies)


def test_a_failure_to_connect_counts_against_the_server(guarded, framework, model):
    with socket.socket() as silent:  # it is bound, but does not listen
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(Exception, match=r"(?i)connect|reach|task"):
            asyncio.run(framework().with_mcp(f"http://{address}/mcp?key=marmalade"))
    [span] = guarded.flushed("tool")
    assert (span[names.TOOL], span.failed, names.BLAMELESS in span) == (f"mcp:{address}", True, False)
    assert not any(b"marmalade" in body for body in guarded.bodies)


@pytest.mark.parametrize(
    ("fallback", "told"), [(None, "stock is unavailable"), (lambda item: f"Some {item}.", "Some pens.")]
)
def test_a_circuit_opens_on_an_mcp_tool(supervisor, framework, model, shop, fallback, told):
    reknit.init(service="support", tools={"stock": {"fallback": fallback}})
    supervisor.grant(lease("break_circuit", target_kind="tool", target="stock"))
    model.script([call("stock", item="pens")])
    assert asyncio.run(framework().with_mcp(shop)) == "Done."
    assert told in results(model.requests[-1])[0]


def test_a_loop_on_an_mcp_tool_is_stopped(supervisor, framework, model, shop):
    reknit.init(service="support", stop_loops=True, budget=reknit.Budget(steps=40))
    model.decide = lambda request: [call("stock", item="pens")]
    with pytest.raises(reknit.LoopDetected):
        asyncio.run(framework().with_mcp(shop))
