"""Tools of a real MCP server, over HTTP on loopback, in the frameworks that come with a client."""

import socket
import threading

import pytest
import uvicorn

import reknit
from reknit.protocol import names
from testkit.helpers import eventually
from tests.frameworks.scripted import call, results
from tests.frameworks.separate.drivers import DRIVERS
from tests.frameworks.separate.tools import circuit

pytestmark = pytest.mark.parametrize("name", ["crewai", "google-adk", "strands"])


@pytest.fixture(scope="module")
def shop():
    from mcp.server.fastmcp import FastMCP

    mcp = FastMCP("shop", log_level="CRITICAL")

    @mcp.tool()
    def stock(item: str) -> str:
        """Count an item."""
        if item == "broken":
            raise ConnectionError("The database is down.")
        return "Three left."

    server = uvicorn.Server(uvicorn.Config(mcp.streamable_http_app(), log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server.should_exit = True
        thread.join()


def ask_for(model, *items):
    """Under the name that the framework gave the tool: CrewAI puts the server's before it."""

    def decide(request):
        left = items[len(results(request)) :]
        return [call(request["tools"][0]["function"]["name"], item=left[0])] if left else "Done."

    model.decide = decide


def test_an_error_is_a_failure_and_a_circuit_then_serves_the_fallback(guarded, model, shop, name):
    ask_for(model, "pens", "broken")
    assert DRIVERS[name]().with_server(shop) == "Done."
    tool = model.requests[0]["tools"][0]["function"]["name"]
    assert [(span[names.TOOL], span.failed) for span in guarded.flushed("tool")] == [(tool, False), (tool, True)]
    reknit.init(service="support", tools={tool: {"fallback": lambda item: f"Some {item}."}})
    guarded.grant(circuit(tool))
    ask_for(model, "pens")
    assert DRIVERS[name]().with_server(shop) == "Done."
    assert "Some pens." in results(model.requests[-1])[0]


def test_a_loop_is_stopped(supervisor, model, shop, name):
    reknit.init(service="support", stop_loops=True, budget=reknit.Budget(steps=60))
    ask_for(model, *["pens", "ink"] * 15)
    with pytest.raises(reknit.LoopDetected):
        DRIVERS[name]().with_server(shop)
