import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider

import reknit
from reknit.protocol import names
from tests.frameworks.scripted import call
from tests.frameworks.separate.drivers import CrewAi
from tests.frameworks.separate.tools import agents_of, circuit, in_turn, outcomes, search


def test_a_crew_is_one_run_and_each_agent_a_step_named_without_the_inputs(guarded, model):
    from crewai import Crew, Task

    first = CrewAi(search).agent("{topic} researcher\n")
    second = CrewAi().agent("writer")
    tasks = [
        Task(description="Read.", expected_output="Notes.", agent=first, async_execution=True),
        Task(description="Write.", expected_output="Text.", agent=second),
    ]
    in_turn(model, [call("search", query="x")])
    Crew(agents=[first, second], tasks=tasks).kickoff({"topic": "s3cret"})
    assert agents_of(guarded, "model") == ["{topic} researcher"] * 2 + ["writer"]
    assert [(run.name, run[names.RUN_MODEL_CALLS]) for run in guarded.spans("run")] == [("crew", 3)]
    assert not any(b"s3cret" in body for body in guarded.bodies)


@pytest.mark.parametrize("stream", [False, True])
def test_a_flow_is_one_run_over_its_crews_and_agents(guarded, model, stream):
    from crewai.flow.flow import Flow, listen, start

    class Ticket(Flow):
        @start()
        def read(self):
            return CrewAi().sync()

        @listen(read)
        async def answer(self):
            return (await CrewAi().agent("writer").kickoff("Write.")).raw

    list(Ticket(stream=stream).kickoff())
    assert agents_of(guarded, "model") == ["clerk", "writer"]
    assert [run.name for run in guarded.spans("run")] == ["Ticket"]


@pytest.mark.parametrize(
    "kick_off",
    [
        lambda driver: driver.agent().kickoff("Help."),
        lambda driver: asyncio.run(driver.agent().kickoff_async("Help.")),
        lambda driver: asyncio.run(driver.crew().kickoff_async()),
        lambda driver: list(driver.crew(stream=True).kickoff()),
        lambda driver: driver.crew(driver.agent(max_execution_time=30)).kickoff(),
    ],
    ids=["agent", "agent-async", "crew-in-thread", "crew-stream", "time-limit"],
)
def test_every_kickoff_raises_its_stop(supervisor, model, kick_off):
    reknit.init(service="support", budget=reknit.Budget(steps=4))
    model.decide = lambda request: [call("search", query=f"page {len(model.requests)}")]
    with pytest.raises(reknit.BudgetExceeded):
        kick_off(CrewAi(search))
    assert outcomes(supervisor, "model") == ["ok", "ok", "guard"]  # and the task is not started again
    assert [run[names.RUN_STOPPED] for run in supervisor.spans("run")] == ["budget"]


def test_a_lite_agents_kickoff_is_a_run(guarded, model):
    from crewai.lite_agent import LiteAgent

    asyncio.run(LiteAgent(role="clerk", goal="Help.", backstory="Kind.", llm="gpt-4o").kickoff_async("Help."))
    assert [(run.name, run[names.RUN_MODEL_CALLS]) for run in guarded.flushed("run")] == [("clerk", 1)]


def test_a_loop_of_two_calls_which_crewai_misses_is_stopped(supervisor, model):
    reknit.init(service="support", stop_loops=True)
    model.decide = lambda request: [call("search", query="ab"[len(model.requests) % 2])]
    with pytest.raises(reknit.LoopDetected):
        CrewAi(search).run()


@pytest.mark.parametrize("way", ["kickoff", "akickoff"])
@pytest.mark.parametrize("broken", [False, True])
def test_an_action_written_in_text_passes_the_gate_once(guarded, model, monkeypatch, way, broken):
    guarded.grant(*[circuit()] * broken)
    crew = CrewAi(search).crew()
    monkeypatch.setattr(type(crew.agents[0].llm), "supports_function_calling", lambda self: False)
    in_turn(model, 'Thought: look\nAction: search\nAction Input: {"query": "x"}', "Thought: ok\nFinal Answer: Done.")
    output = getattr(crew, way)()
    assert (asyncio.run(output) if way == "akickoff" else output).raw == "Done."
    assert ("search is unavailable" if broken else "Nothing on x.") in str(model.requests[-1])
    assert outcomes(guarded, "tool") == ["failed" if broken else "ok"]


def test_a_tool_class_is_named_as_the_model_sees_it_and_may_report_failure(guarded):
    from crewai.tools import BaseTool
    from crewai.tools.tool_failure import ToolFailure

    class Lookup(BaseTool):
        name: str = "Look Up Order"
        description: str = "Find an order."

        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

        def _run(self, order: str):
            return ToolFailure(message="The database is down.")

    Lookup().run(order="A17")
    assert [(span[names.TOOL], span.failed) for span in guarded.flushed("tool")] == [("look_up_order", True)]


def test_the_telemetry_that_crewai_sends_its_makers_does_not_get_the_runs_names(guarded):
    from crewai_core.telemetry import TRACER_NAME

    with reknit.run("refund", session="ann@example.com"):
        span = TracerProvider().get_tracer(TRACER_NAME).start_span("Task Execution")
    assert dict(span.attributes) == {}
