import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain_core.tools import BaseTool, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.store.memory import InMemoryStore

import reknit
from reknit.rewind import Change, Rewind
from tests.guard.fakes import completion, reply
from tests.rewind.graphs import chain, on


@pytest.fixture
def mailer(db, provider):
    """An agent that sends one e-mail, which the stronger model words otherwise."""
    sent = []

    @tool
    def send_email(to: str, body: str) -> str:
        """Send an e-mail."""
        sent.append(body)
        return f"sent as number {len(sent)}"

    def respond(request):
        body, last = completion(model=request["model"]), request["messages"][-1]
        message = body["choices"][0]["message"]
        if last["role"] == "tool":
            message["content"] = last["content"]
        else:
            arguments = {"to": "a@example.com", "body": "Dear customer" if request["model"] == "gpt-4o" else "Hi"}
            function = {"name": "send_email", "arguments": json.dumps(arguments)}
            message["tool_calls"] = [{"id": f"call-{len(provider.requests)}", "type": "function", "function": function}]
        return reply(body)

    provider.respond = respond
    model = ChatOpenAI(model="gpt-4o-mini", base_url=provider.url, api_key="none")
    agent = create_agent(model, [send_email], checkpointer=db.saver)
    agent.invoke({"messages": ["Write to the customer"]}, on())
    return Rewind(agent), sent


@pytest.mark.parametrize("before", ["model", "tools"])
def test_one_email_in_all(mailer, before):
    rewind, sent = mailer
    fork = rewind.fork("t", before)
    assert sent == ["Hi"] and [write.handling for write in fork.writes] == ["replayed"]
    assert fork.fork.state["messages"][-1]["content"] == "sent as number 1"
    assert fork.comparison.diverges_at is None and fork.comparison.state == ()
    assert "HTTP, SQL, files" in fork.notes[-1]


def test_another_email_stops_the_fork_unless_it_is_allowed(mailer):
    rewind, sent = mailer
    fork = rewind.fork("t", "model", Change(model="gpt-4o"))
    assert (fork.status, sent) == ("stopped", ["Hi"])
    assert "--allow send_email" in fork.reason and fork.writes[0].arguments["body"] == "Dear customer"
    fork = rewind.fork("t", "model", Change(model="gpt-4o"), allow=["send_email"])
    assert (fork.status, sent) == ("finished", ["Hi", "Dear customer"])


@pytest.mark.parametrize("session", [None, "another"])
def test_a_swallowed_refusal_still_stops_the_fork_and_reads_run(sqlite, session):
    calls = []
    look = reknit.tool(name="look", read_only=True)(lambda: calls.append("look"))
    charge = reknit.tool(name="charge")(lambda: calls.append("charge"))

    def pay(state):
        look()
        try:
            with reknit.run("paying", session=session):
                charge()
        except Exception:
            return {"text": "ignored"}

    graph = chain({"pay": pay}).compile(sqlite.saver)
    graph.invoke({}, on())
    assert Rewind(graph, gate=bool).fork("t", "pay").status == "stopped"
    assert calls == ["look", "charge", "look"]


def test_a_call_in_the_threads_journal_gets_its_result(db, supervisor):
    reknit.init(service="shop")
    charged = []

    @reknit.tool
    def charge(amount):
        charged.append(amount)
        return {"receipt": len(charged)}

    graph = chain({"pay": lambda state: {"log": [charge(state["value"])]}}).compile(db.saver)
    with reknit.run("order", plan=reknit.Plan(goal="Charge once", steps=[reknit.Step("charge", times=1)])):
        graph.invoke({"value": 5}, on())
    assert Rewind(graph).fork("t", "pay").fork.state["log"] == [{"receipt": 1}]
    assert Rewind(graph).fork("t", "pay", Change(state={"value": 6})).status == "stopped"
    assert charged == [5]


def test_a_fork_reads_the_store_and_keeps_its_writes_to_itself(sqlite):
    def remember(state, runtime):
        known = runtime.store.get(("facts",), "known").value["n"]
        runtime.store.put(("facts",), "learnt", {"n": known + state["value"]})
        return {"value": runtime.store.get(("facts",), "learnt").value["n"]}

    (store := InMemoryStore()).put(("facts",), "known", {"n": 10})
    graph = chain({"remember": remember}).compile(sqlite.saver, store=store)
    graph.invoke({"value": 1}, on())
    assert Rewind(graph).fork("t", "remember", Change(state={"value": 2})).fork.state["value"] == 12
    assert store.get(("facts",), "learnt").value == {"n": 11}


def delegating(db, thread_of, how="invoke"):
    """A graph whose node works on a thread of its own, through a graph with its own checkpointer and store."""
    store, saver = InMemoryStore(), InMemorySaver() if how.startswith("a") else db.saver

    def remember(state):
        get_store().put(("notes",), str(len(store.search(("notes",)))), {})
        return {"log": ["remembered"]}

    helper = chain({"remember": remember}).compile(saver, store=store, name="helper")
    helper.invoke({"value": 0}, on("side"))

    def call(config):
        place = on(thread_of(config["configurable"]["thread_id"]))
        return getattr(helper, how)(*((place, {"value": 1}) if "update" in how else ({"value": 1}, place)))

    def delegate(state, config):
        asyncio.run(call(config)) if how.startswith("a") else call(config)

    graph = chain({"delegate": delegate}).compile(db.saver)
    graph.invoke({"value": 0}, on())
    return Rewind(graph), lambda: (len(list(saver.list(on("side")))), len(store.search(("notes",))))


@pytest.mark.parametrize("how", ["invoke", "ainvoke", "update_state", "aupdate_state"])
def test_a_graph_that_would_change_another_thread_stops_the_fork_unless_it_is_allowed(sqlite, how):
    rewind, sizes = delegating(sqlite, lambda thread: "side", how)
    checkpoints, notes = sizes()
    fork = rewind.fork("t", "delegate")
    assert (fork.status, sizes()) == ("stopped", (checkpoints, notes)) and "--allow helper" in fork.reason
    assert rewind.fork("t", "delegate", allow=["helper"]).status == "finished"
    assert sizes()[0] > checkpoints and sizes()[1] == notes


def test_a_graph_may_begin_a_new_thread_and_its_store_is_kept_as_it_was(sqlite):
    rewind, sizes = delegating(sqlite, lambda thread: f"{thread}-helper")
    before = sizes()
    assert (rewind.fork("t", "delegate").status, sizes()) == ("finished", before)


def test_a_tool_that_overrides_run_stops_the_fork_unless_it_is_allowed(sqlite):
    sent = []

    class Pager(BaseTool):
        name: str = "pager"
        description: str = "Wake someone."

        def _run(self):
            sent.append("page")

        def run(self, *args, **kwargs):
            self._run()

    graph = chain({"page": lambda state: Pager().invoke({})}).compile(sqlite.saver)
    graph.invoke({"value": 0}, on())
    assert (Rewind(graph).fork("t", "page").status, len(sent)) == ("stopped", 1)
    assert (Rewind(graph).fork("t", "page", allow=["pager"]).status, len(sent)) == ("finished", 2)
