import asyncio
import json
import os
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from typer.testing import CliRunner

from reknit.cli import app
from reknit.config.model import Config
from reknit.explain.answers import unverified
from reknit.explain.toolbox import Arguments, Tool, Toolbox
from reknit.server.api.explain import advisor_of
from testkit.serving import in_process
from testkit.telemetry import START, guarded_run
from tests.explain.scripted import scripted

KEY = "sk-proj-" + "a1B2" * 8


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """A supervisor with one failed run, and a scripted model for each list of replies."""
    with ExitStack() as stack:

        def start(*scripts, provider="openai", **settings):
            models = [stack.enter_context(scripted(*replies)) for replies in scripts]
            use = [{"provider": provider, "name": f"model-{n}", "url": one.url} for n, one in enumerate(models)]
            config = Config.model_validate({"models": {"use": use, "investigate": False, **settings}})
            served = stack.enter_context(in_process(tmp_path, config))
            monkeypatch.setenv("REKNIT_URL", served.url)
            served.send(FAILED)
            return served, *models

        yield start


_tool, _model, RUN = guarded_run(tool_fails=True, error=True, message="gave up")
FAILED = [replace(_tool, message=f"401 for key {KEY}"), _model, RUN]
EXPLAIN = [("explain", {"id": RUN.span_id})]


def reknit(*arguments, **options):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result.stdout


def may_call(body):
    return body.get("tools") and body.get("tool_choice") != {"type": "none"}


def ask(question="what just happened?"):
    return json.loads(reknit("ask", "--json", question))


@pytest.mark.parametrize("provider", ["openai", "groq", "anthropic"])
def test_an_answer_lists_its_tools_and_flags_what_none_returned(serve, monkeypatch, provider):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "meant-for-the-provider-alone")
    said = f"Run {RUN.span_id} failed after 1.0 s and cost $0.01, like 37 others such as deadbeef12."
    _, model = serve([EXPLAIN, said], provider=provider)
    answer = ask(f"why does {KEY} fail?")
    assert (answer["text"], answer["model"], answer["notices"]) == (said, "model-0", [])
    assert [tool["name"] for tool in answer["tools"]] == ["explain"]
    assert (answer["cited"], answer["traces"]) == ([RUN.span_id], [RUN.trace_id])
    assert answer["unverified"] == ["deadbeef12", "37"]
    sent = json.dumps(model.requests)
    assert KEY not in sent and "401 for key [masked]" in sent and "meant-for" not in str(model.keys)


def test_without_a_model_it_summarises_and_says_how_to_add_one(serve):
    serve()
    shown = reknit("ask", "what", "just", "happened?")
    assert "No model is configured" in shown and "reknit.yaml" in shown and "There are no incidents." in shown


def test_each_fallback_is_announced(serve):
    *_, second = serve([429], ["All is well."])
    answer = ask()
    assert answer["model"] == "model-1" and "answered 429" in answer["notices"][0]
    assert answer["notices"][0].endswith("Falling back to model-1.")
    second.replies = [500]
    answer = ask()
    assert answer["model"] is None and "plain summary" in answer["notices"][1]


def test_a_model_that_hangs_is_given_up(serve):
    released = threading.Event()
    serve([lambda body: released.wait(60) and "late"], deadline="1s")
    assert "took over 1 s" in ask()["notices"][0]
    released.set()


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("at_once", [1, 9])
def test_a_model_that_never_stops_calling_is_held_to_its_calls_and_tokens(serve, at_once, provider):
    _, model = serve([lambda body: EXPLAIN * at_once if may_call(body) else "Enough."], provider=provider)
    answer = ask()
    assert answer["text"] == "Enough." and 1 <= len(answer["tools"]) <= 6
    assert answer["tokens"] == model.tokens <= 6000


def test_the_chat_remembers_earlier_turns(serve):
    _, model = serve(["First answer.", "Second answer."])
    assert "Second answer." in reknit("ask", input="one?\n\ntwo?\nexit\nthree?\n")
    assert [one["content"] for one in model.requests[-1]["messages"][1:]] == ["one?", "First answer.", "two?"]


def test_a_viewer_can_stream_an_answer_and_an_agent_cannot_ask(serve):
    served, _ = serve([EXPLAIN, "It failed once."])
    reply = served.http.post("/api/v1/ask/stream", json={"question": "why?"}, headers=served.bearer("viewer"))
    events = [json.loads(line.removeprefix("data: ")) for line in reply.text.splitlines() if line]
    assert [event["type"] for event in events] == ["tool", "text", "text", "answer"]
    assert events[1]["text"] + events[2]["text"] == events[3]["answer"]["text"] == "It failed once."
    for path in ("/api/v1/ask", "/api/v1/tools/list_runs", "/mcp"):
        assert served.http.post(path, json={"question": "why?"}, headers=served.bearer("agent")).status_code == 403


def test_a_sentence_is_enriched_only_with_what_the_run_shows(serve):
    served, _ = serve(["Its search tool failed.", "It cost $99.", 500])
    enriched = [asyncio.run(advisor_of(served.services).enrich("It left its plan.", RUN.span_id)) for _ in range(3)]
    assert enriched == ["It left its plan. A model (model-0) adds: Its search tool failed.", *["It left its plan."] * 2]


@pytest.mark.parametrize("transport", ["http", "http with a handshake", "stdio"])
def test_an_mcp_client_reads_runs_explanations_and_aggregates(serve, transport):
    (served,) = serve()
    for docs in range(1, 21):
        served.send(guarded_run(stamp={"reknit.knob.docs": docs}, duration=docs / 2, start=START + docs))

    async def session():
        async with httpx2.AsyncClient(headers=served.bearer("viewer"), trust_env=False, timeout=120) as http:
            stdio = StdioServerParameters(command=sys.executable, args=["-m", "reknit", "mcp"], env=dict(os.environ))
            server = stdio if transport == "stdio" else streamable_http_client(f"{served.url}/mcp", http_client=http)
            async with Client(server, mode="legacy" if "handshake" in transport else "auto") as client:
                calls = [
                    ("aggregate", {"attribute": "docs"}),
                    ("get_span", {"run_id": RUN.trace_id, "span_id": FAILED[0].span_id}),
                    ("list_runs", {"failed_only": True}),
                    ("aggregate", {"attribute": "nothing"}),
                    ("explain", {"id": 3}),
                    ("apply_cure", {}),
                ]
                return (await client.list_tools()).tools, [await client.call_tool(*call) for call in calls]

    tools, results = asyncio.run(session())
    assert len(tools) == 6 and all(tool.annotations.read_only_hint for tool in tools)
    assert [result.is_error for result in results] == [False] * 4 + [True] * 2
    trend, one, runs, unknown, *_ = (result.content[0].text for result in results)
    assert "Latency grows with reknit.knob.docs" in trend and "16 to 20: 5 runs, 0 failed, median 9.0 s" in trend
    assert "It failed: 401 for key [masked]" in one and "They have: service.name, reknit.knob.docs" in unknown
    assert "Of the last 21 runs, 1 failed" in runs and RUN.span_id in runs


def test_the_command_explains_a_run_by_its_trace(serve):
    serve()
    assert "The error began in tool search" in reknit("explain", RUN.trace_id.upper())
    assert "no incident, run or trace" in CliRunner().invoke(app, ["explain", "nothing"]).stderr


def test_figures_may_be_rounded_and_ids_shortened():
    sources = ["Run 0a1b2c3d4e5f6071 at 2027-01-02T09:15:30Z: 1,250 tokens, 62% of 1.26 s, $0.0104, gpt-4o."]
    assert not unverified("1. At 09:15, 0a1b2c3d used 1250 tokens in 1.3 s or 1260 ms (62%) on gpt-4o: $0.01.", sources)
    assert unverified("At 10:15, 62 runs took 1.4 s, 15%.", sources) == ("10:15", "62", "1.4", "15%")


def test_a_secret_attribute_s_values_are_not_listed(serve):
    (served,) = serve()
    served.send(guarded_run(stamp={"db.password": "hunter2"}))
    result = asyncio.run(advisor_of(served.services).toolbox.call("aggregate", {"attribute": "password"}))
    assert result.text == "db.password holds a secret."


def test_a_result_is_masked_off_the_caller_s_loop():
    async def read(asked):
        return (threading.current_thread().name for _ in range(1))

    result = asyncio.run(Toolbox([Tool("where", Arguments, read)]).call("where", {}))
    assert not result.failed and result.text != threading.current_thread().name


def test_a_figure_that_only_the_question_gave_is_flagged(serve):
    serve(["Yes, 500 runs failed."])
    assert ask("did 500 runs fail?")["unverified"] == ["500"]


def test_without_the_extra_each_way_in_names_the_command_that_adds_it(serve, monkeypatch):
    served, _ = serve(["unused"])
    for module in ("mcp", "reknit.explain.mcp", "pydantic_ai.models.openai"):
        monkeypatch.setitem(sys.modules, module, None)
    messages = (
        ask()["notices"][0],
        served.http.post("/mcp", json={}, headers=served.bearer("viewer")).json()["detail"],
        CliRunner().invoke(app, ["mcp"]).stderr,
    )
    assert all('pip install ".[models]"' in one for one in messages)
