import pytest

import reknit
from reknit.protocol import names
from tests.frameworks.scripted import call
from tests.frameworks.separate.drivers import Smolagents
from tests.frameworks.separate.tools import agents_of, circuit, in_turn, outcomes, search


def code(text):
    return f"<code>\n{text}\n</code>"


def test_the_calls_of_an_agents_code_count_in_its_run_though_it_swallows_the_stop(supervisor, model):
    reknit.init(service="support", budget=reknit.Budget(steps=3))
    swallowing = "for word in 'abcd':\n  try:\n    search(word)\n  except Exception:\n    pass\nfinal_answer('Fine.')"
    in_turn(model, code(swallowing))
    with pytest.raises(reknit.BudgetExceeded):
        Smolagents(search).agent("CodeAgent").run("Help.")
    assert outcomes(supervisor, "tool") == ["ok", "ok", "guard", "guard"]
    assert len(supervisor.spans("run")) == 1


def test_code_does_not_take_a_refusal_for_a_result(guarded, model):
    guarded.grant(circuit())
    in_turn(model, code("final_answer(search('x'))"), code("final_answer('Sorry.')"))
    assert Smolagents(search).agent("CodeAgent").run("Help.") == "Sorry."
    assert "search is unavailable" in str(model.requests[-1])


@pytest.mark.parametrize("written", ["search('x')", "search(query='x')", "search({'query': 'x'})"])
def test_a_fallback_gets_codes_arguments_by_name(supervisor, model, written):
    reknit.init(service="support", tools={"search": {"fallback": lambda *, query: [query]}})
    supervisor.grant(circuit())
    in_turn(model, code(f"final_answer({written})"))
    assert Smolagents(search).agent("CodeAgent").run("Help.") == ["x"]


def test_a_managed_agent_is_a_step(guarded, model):
    billing = Smolagents(search).agent(name="billing", description="Knows bills.")
    in_turn(model, [call("billing", task="Help.")], [call("search", query="x")])
    Smolagents().agent(managed_agents=[billing]).run("Help.")
    assert agents_of(guarded, "model") == ["clerk", "billing", "billing", "clerk"]
    assert (agents_of(guarded, "tool"), len(guarded.spans("run"))) == (["billing"], 1)


def test_a_stop_is_not_turned_into_the_last_answer(supervisor, model):
    reknit.init(service="support", budget=reknit.Budget(steps=2))
    model.script([call("search", query="x")])
    with pytest.raises(reknit.BudgetExceeded):
        Smolagents(search).agent().run("Help.", max_steps=1)


def test_a_refusal_is_not_retried_as_a_rate_limit(guarded, model):
    attempts = []

    def refused():
        attempts.append(1)
        raise reknit.BudgetExceeded("the run has spent $0.4291")

    with pytest.raises(reknit.BudgetExceeded):
        Smolagents().agent().model.retryer(refused)
    assert attempts == [1]


def test_the_decorator_keeps_reknits_options(guarded):
    import smolagents

    @reknit.tool(failed_if=lambda result: result == "503")
    def status(order: str) -> str:
        """Find an order.

        Args:
            order: Its id.
        """
        return "503"

    with pytest.warns(UserWarning, match="decorators other than @tool"):
        smolagents.tool(status)("A17", sanitize_inputs_outputs=True)
    assert [(span[names.TOOL], span.failed) for span in guarded.flushed("tool")] == [("status", True)]


def test_a_remote_executor_is_reported(guarded, model, caplog):
    agent = Smolagents().agent("CodeAgent")
    agent.executor_type = "docker"  # the executor itself stays local
    in_turn(model, code("final_answer('Done.')"))
    agent.run("Help.")
    assert "tools that smolagents runs in its docker executor" in caplog.text
