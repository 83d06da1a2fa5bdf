from contextlib import suppress

from langgraph.graph import END

from reknit.rewind import Rewind
from tests.rewind.graphs import chain, logging, on


def test_failures_are_counted_where_they_surface(db):
    nodes = {
        "parse": lambda state: {"value": 12 // state["value"]},
        "check": lambda state: {"text": str(state["value"])},
    }
    graph = chain(nodes).compile(db.saver)
    for value in (0, 1, 2, 3, 4):
        with suppress(ZeroDivisionError):
            graph.invoke({"value": value}, on(f"t{value}"))
    chain(logging([], "other")).compile(db.saver).invoke({}, on("another graph's"))
    rewind = Rewind(graph, gate=lambda state: state["value"] < 5, failed_if=lambda output: output.get("text") == "12")
    rewind.fork("t1", "parse")

    table = rewind.reliability()
    assert (table.passed, table.failed, table.surfaced_at_end) == (3, 2, 0)
    assert [(one.node, one.visits, one.pass_rate, one.surfaced) for one in table.nodes] == [
        ("parse", 5, 0.8, 1),
        ("check", 4, 0.75, 1),
    ]
    assert "Left out: 1 threads" in table.notes[0]
    gated = rewind.reliability(gate=True)
    assert (gated.passed, gated.failed, gated.surfaced_at_end) == (2, 3, 1)


def test_a_node_that_fails_and_then_passes_fails_no_run(sqlite):
    builder = chain({"test": lambda state: {"value": state["value"] + 1}})
    graph = builder.add_conditional_edges("test", lambda state: "test" if state["value"] < 2 else END)
    graph = graph.compile(sqlite.saver)
    graph.invoke({"value": 0}, on())
    table = Rewind(graph, failed_if=lambda output: output["value"] < 2).reliability()
    assert (table.pass_rate, table.nodes[0].pass_rate) == (1, 0.5)
