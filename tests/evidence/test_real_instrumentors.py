"""Real instrumentors, clients and exporters against a real supervisor. Only the model is simulated."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4

import pytest

from testkit.serving import in_process

HERE = Path(__file__).parent
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
COST = (1000 * 2.5 + 100 * 10) / 1e6


class SimulatedModel(BaseHTTPRequestHandler):
    """Calls the first tool that it is offered, once, and then answers."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message, reason = {"role": "assistant", "content": "Done."}, "stop"
        if request.get("tools") and request["messages"][-1]["role"] != "tool":
            function = {"name": request["tools"][0]["function"]["name"], "arguments": "{}"}
            message["tool_calls"], reason = [{"id": "c1", "type": "function", "function": function}], "tool_calls"
        reply = {"id": uuid4().hex, "object": "chat.completion", "created": 1, "model": "gpt-4o-2024-08-06"}
        reply |= {"choices": [{"index": 0, "message": message, "finish_reason": reason}], "usage": USAGE}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with in_process(tmp_path) as served:
        yield served


@pytest.fixture
def run_agent(server):
    def run(program, *scenarios):
        token = {"OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer%20{server.tokens['agent']}"}
        environment = os.environ | token | {"REKNIT_URL": server.url}
        model_url = f"http://127.0.0.1:{model.server_port}/v1"
        subprocess.run([*program, model_url, server.url, server.grpc, *scenarios], env=environment, check=True)
        runs = server.get("runs")
        assert len({run["service"] for run in runs}) == len(runs)
        return {run["service"]: run for run in runs}

    with ThreadingHTTPServer(("127.0.0.1", 0), SimulatedModel) as model:
        threading.Thread(target=model.serve_forever).start()
        try:
            yield run
        finally:
            model.shutdown()


def totals(run):
    return run["name"], run["model_calls"], run["input_tokens"], run["output_tokens"], run["cost_usd"]


PYTHON = [sys.executable, HERE / "instrumented_agent.py"]


def test_python_instrumentors_alone_and_together_give_one_record_over_both_transports(server, run_agent):
    scenarios = ["genai/grpc", "openinference/http", "openllmetry/grpc", "genai+openinference+openllmetry/http"]
    runs = run_agent(PYTHON, *scenarios)
    assert {name: totals(run) for name, run in runs.items()} == dict.fromkeys(scenarios, ("answer", 1, 1000, 100, COST))
    assert runs[scenarios[-1]]["spans"] > 2
    for run in runs.values():
        assert "answered" in [log["body"] for log in server.get(f"runs/{run['id']}")["logs"]]
    assert all(one["traces"] and one["logs"] and one["metrics"] for one in server.get("status")["services"])


def test_the_guard_with_other_instrumentors_counts_a_call_once(server, run_agent):
    (run,) = run_agent(PYTHON, "genai+openinference/guard").values()
    assert totals(run) == ("answer", 1, 1000, 100, COST)
    with server.services.database.read() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM spans").scalar() == 4  # the run, and three reports


def test_vercels_sdk_gives_one_record_through_each_of_nodes_exporters(server, run_agent):
    if not (shutil.which("node") and (HERE / "node/node_modules").is_dir()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Node, and `npm install` in tests/evidence/node")
    runs = run_agent(["node", HERE / "node/agent.mjs"])
    expected = ("answer", 2, 2000, 200, 2 * COST)
    assert {name: totals(run) for name, run in runs.items()} == dict.fromkeys(["json", "protobuf", "grpc"], expected)
    for run in runs.values():
        failed = [one for one in server.get(f"runs/{run['id']}")["spans"] if one["error"]]
        assert [one["attributes"]["gen_ai.tool.name"] for one in failed] == ["search"]
