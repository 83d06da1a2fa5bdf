"""An application that traces its framework already, and sends those spans to the same, real, supervisor."""

import json
from pathlib import Path

import pytest

from reknit.protocol import names
from testkit.helpers import eventually
from testkit.serving import in_process
from tests.frameworks.scripted import INPUT, OUTPUT, call

OPENINFERENCE = "from openinference.instrumentation.langchain import LangChainInstrumentor as I; I().instrument()"
OPENLLMETRY = "from opentelemetry.instrumentation.langchain import LangchainInstrumentor as I; I().instrument()"
FOR_AGENTS = "from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor as I; I().instrument()"
INIT = "reknit.init(service='support')"
IMPORTS = {
    "langchain": "import langchain.agents, langchain_openai",
    "agents-sdk": "import agents; agents.set_trace_processors([])",
    "pydantic-ai": "import pydantic_ai",
}

SCRIPT = """
import json, os, reknit
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from tests.frameworks.drivers import DRIVERS, WAYS

{imports}
provider, memory = TracerProvider(resource=Resource({{"service.name": "support"}})), InMemorySpanExporter()
headers = {{"Authorization": "Bearer " + os.environ["REKNIT_AGENT_TOKEN"]}}
provider.add_span_processor(export.SimpleSpanProcessor(memory))
provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter("{url}/v1/traces", headers=headers)))
trace.set_tracer_provider(provider)
{first}
{second}

@reknit.tool(read_only=True)
def search(query: str) -> str:
    "Search the manual."
    return "Nothing."

for way in WAYS:
    DRIVERS["{framework}"](search).run(way)
spans = [span for span in memory.get_finished_spans() if not span.name.startswith("create_agent")]  # which is no run
ours = [span for span in spans if span.instrumentation_scope.name == "reknit"]
print(json.dumps({{"theirs": len(spans) - len(ours), "ours": [json.loads(span.to_json()) for span in ours]}}))
"""


@pytest.mark.parametrize(
    ("framework", "first", "second"),
    [
        pytest.param("langchain", OPENINFERENCE, INIT, id="langchain-openinference"),
        pytest.param("langchain", OPENLLMETRY, INIT, id="langchain-openllmetry"),
        pytest.param("langchain", INIT, OPENLLMETRY, id="langchain-openllmetry-later"),
        pytest.param("agents-sdk", INIT, FOR_AGENTS, id="agents-sdk-openinference"),
        pytest.param("pydantic-ai", INIT, "pydantic_ai.Agent.instrument_all()", id="pydantic-ai-its-own"),
    ],
)
def test_its_exporters_keep_working_and_nothing_counts_twice(
    model, python, monkeypatch, tmp_path, framework, first, second
):
    model.script([call("search", query="s3cret")])
    monkeypatch.chdir(Path(__file__).parents[2])
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")  # its processors, which would call home, are removed
    with in_process(tmp_path) as served:
        monkeypatch.setenv("REKNIT_URL", served.url)
        monkeypatch.setenv("REKNIT_AGENT_TOKEN", served.tokens["agent"])
        imports = IMPORTS[framework]
        done = python(SCRIPT.format(url=served.url, imports=imports, framework=framework, first=first, second=second))
        exported = json.loads(done.stdout)
        sent = exported["theirs"] + len(exported["ours"])
        eventually(lambda: sum(run["spans"] for run in served.get("runs")) == sent)
        runs = served.get("runs")
    totals = [
        [run[key] for key in ("name", "model_calls", "tool_calls", "input_tokens", "output_tokens")] for run in runs
    ]
    assert totals == [["clerk", 2, 1, 2 * INPUT, 2 * OUTPUT]] * 3
    assert exported["theirs"] >= 9
    assert [span["attributes"][names.KIND] for span in exported["ours"]].count("tool") == 3
    assert "s3cret" not in done.stdout
    assert "Reknit" not in done.stderr
