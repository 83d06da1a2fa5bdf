"""Against a simulated SigNoz MCP server, whose calls are checked with the real one's catalogue."""

import asyncio
import json
import socket
import threading

import pytest
import uvicorn
from mcp.server.transport_security import TransportSecuritySettings

from reknit.explain.mcp import mcp_server
from reknit.explain.signoz import ALLOWED, signoz_tools
from reknit.explain.toolbox import Toolbox
from reknit.replies import ToolDescription, ToolResult
from testkit.helpers import eventually

TRACE, SPAN = "ab" * 16, "cd" * 8
SPAN_ROW = {
    "trace_id": TRACE,
    "span_id": SPAN,
    "parent_span_id": "",
    "name": "chat",
    "timestamp": "2027-01-02T08:20:57.6Z",
    "duration_nano": 2 * 10**9,
    "has_error": True,
    "status_message": "overloaded",
    "service.name": "shop",
}
ATTRIBUTES = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 1000}
LOG_ROW = {
    "timestamp": 18 * 10**17,
    "severity_number": 17,
    "body": "token=abc123 refused",
    "trace_id": TRACE,
    "span_id": SPAN,
    "resources_string": {},
    "attributes_string": {},
    "attributes_number": {},
    "attributes_bool": {},
}


def reply(tool, arguments):
    def rows(row):
        return {"data": {"data": {"results": [{"rows": [{"data": row}]}]}}}

    if tool == "signoz_execute_builder_query":
        logs = arguments["query"]["compositeQuery"]["queries"][0]["spec"]["signal"] == "logs"
        return rows(LOG_ROW if logs else SPAN_ROW | {"attributes": ATTRIBUTES})
    return {
        "signoz_list_services": {"data": [{"serviceName": "shop", "numCalls": 9, "numErrors": 2, "p99": 3e9}]},
        "signoz_search_traces": rows(SPAN_ROW),
        "signoz_search_logs": rows(LOG_ROW),
        "signoz_list_metrics": {"data": {"metrics": [{"metricName": "queue", "type": "gauge"}]}},
        "signoz_query_metrics": {"data": {"data": {"results": [{"data": [[7]]}]}}}
        if arguments.get("metricName") == "queue"
        else [],
    }[tool]


@pytest.fixture(scope="module")
def signoz():
    calls = []

    async def listing():
        return [ToolDescription(name=name, description="", input_schema={"type": "object"}) for name in ALLOWED]

    async def calling(tool, arguments):
        calls.append((tool, arguments))
        if arguments.get("metricName") == "nope":
            return ToolResult("no such metric", failed=True)
        return ToolResult(json.dumps(reply(tool, arguments)))

    unchecked = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    app = mcp_server(listing, calling).streamable_http_app(
        json_response=True, stateless_http=True, transport_security=unchecked
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        eventually(lambda: server.started)
        yield Toolbox(signoz_tools(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", None)), calls
        server.should_exit = True
        thread.join()


ASKED = [
    ("signoz_services", {}, "shop: 9 calls, 2 errors, p99 3.0 s."),
    ("signoz_traces", {"service": "shop", "failed_only": True}, "chat in shop, 2.0 s, failed: overloaded"),
    ("signoz_trace", {"trace_id": TRACE}, "The error began in model gpt-4o"),
    ("signoz_trace", {"trace_id": TRACE, "span_id": SPAN}, "gen_ai.usage.input_tokens=1000"),
    ("signoz_logs", {"containing": "refused"}, "token=[masked] refused"),
    ("signoz_metrics", {}, "queue (gauge)"),
    ("signoz_metrics", {"name": "queue", "service": "shop"}, "queue over 60 minutes: 7"),
    ("signoz_metrics", {"name": "nope"}, "refused: no such metric"),
    ("signoz_metrics", {"name": "odd"}, "a shape that is not known"),
]


@pytest.mark.parametrize(("tool", "arguments", "told"), ASKED)
def test_each_tool_reads_its_reply(signoz, tool, arguments, told):
    assert told in asyncio.run(signoz[0].call(tool, arguments)).text


def test_only_reading_tools_are_called_and_as_the_catalogue_describes_them(signoz, shared):
    toolbox, calls = signoz
    listed = json.loads((shared / "signoz/mcp/wire-catalog/tools-list.json").read_text())["response"]["result"]["tools"]
    catalogue = {tool["name"]: tool for tool in listed}
    for tool, arguments, _ in ASKED:
        asyncio.run(toolbox.call(tool, arguments))
    assert {tool for tool, _ in calls} == ALLOWED
    for tool, arguments in calls:
        schema = catalogue[tool]["inputSchema"]
        assert catalogue[tool]["annotations"]["readOnlyHint"]
        assert set(schema.get("required", ())) <= set(arguments) <= set(schema["properties"])


def test_a_model_s_words_stay_a_quoted_value(signoz):
    toolbox, calls = signoz
    asyncio.run(toolbox.call("signoz_logs", {"service": "x' OR 'a'='a"}))
    assert calls[-1][1]["filter"] == r"resource.service.name = 'x\' OR \'a\'=\'a'"


def test_a_server_that_is_down_is_a_failed_call():
    with socket.socket() as held:  # bound and not listening, so the port is ours and refuses
        held.bind(("127.0.0.1", 0))
        toolbox = Toolbox(signoz_tools(f"http://127.0.0.1:{held.getsockname()[1]}/mcp", None))
        result = asyncio.run(toolbox.call("signoz_services", {}))
    assert result.failed and "did not answer" in result.text
