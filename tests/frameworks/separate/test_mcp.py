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

# CrewAI 1.15's own client fails every call over HTTP as it disconnects, with or without the guard.
both = pytest.mark.parametrize("name", ["google-adk", "strands"])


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
    model.script(*[[call("stock", item=item)] for item in items])


@both
def test_an_error_is_a_failure_and_a_circuit_then_serves_the_fallback(guarded, model, shop, name):
    ask_for(model, "pens", "broken")
    assert DRIVERS[name]().with_server(shop) == "Done."
    assert [(span[names.TOOL], span.failed) for span in guarded.flushed("tool")] == [("stock", False), ("stock", True)]
    reknit.init(service="support", tools={"stock": {"fallback": lambda item: f"Some {item}."}})
    guarded.grant(circuit("stock"))
    ask_for(model, "pens")
    assert DRIVERS[name]().with_server(shop) == "Done."
    assert "Some pens." in results(model.requests[-1])[0]


@both
def test_a_loop_is_stopped(supervisor, model, shop, name):
    reknit.init(service="support", stop_loops=True, budget=reknit.Budget(steps=60))
    ask_for(model, *["pens", "ink"] * 15)
    with pytest.raises(reknit.LoopDetected):
        DRIVERS[name]().with_server(shop)


def test_a_write_whose_answer_strands_could_not_read_is_not_made_again(guarded, model, shop, monkeypatch):
    from strands.tools.mcp import MCPClient

    monkeypatch.setattr(MCPClient, "map_mcp_content_to_tool_result_content", lambda self, content: 1 / 0)
    ask_for(model, "pens", "pens")
    plan = reknit.Plan(goal="Once", steps=[reknit.Step("stock", times=1)])
    with pytest.raises(reknit.PlanViolation), reknit.run("once", plan=plan):
        DRIVERS["strands"]().with_server(shop)
