"""A service that makes up a tool's name for every call."""

import time

from reknit.measures.modes import BUILT_IN
from reknit.protocol import names
from reknit.supervisor.detection import aggregator
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.healthy_values import BLOCK
from reknit.supervisor.detection.runs import Key
from testkit.exporting import console, megabytes
from testkit.helpers import eventually
from testkit.serving import own_process
from testkit.telemetry import START, guarded_run, span, traces_request

NAMES, A_RUN = 100_000, 50


def run_of_tools(tools, failing=(), start=START):
    *_, run = guarded_run(start=start)
    common = {names.RUN_ID: run.span_id, names.KIND: names.TOOL_CALL}
    calls = [span("call", common | {names.TOOL: tool}, parent=run, error=tool in failing) for tool in tools]
    return [*calls, run]


def made_up_runs():
    """One encoded run, with its id and its tools' names swapped each time. One call in five fails."""
    tools = [f"@@@@@@-{number}" for number in range(A_RUN)]
    spans = run_of_tools(tools, tools[::5], time.time())
    body, run_id = traces_request(spans).SerializeToString(), spans[-1].span_id
    for number in range(NAMES // A_RUN):
        new_id = f"f{number:015x}"
        swapped = body.replace(run_id.encode(), new_id.encode()).replace(bytes.fromhex(run_id), bytes.fromhex(new_id))
        yield swapped.replace(b"@@@@@@", b"%06d" % number)


def test_memory_holds_a_real_fault_is_found_and_every_page_answers(tmp_path):
    with own_process(tmp_path) as server:
        now = time.time()
        runs = list(made_up_runs())
        for first in range(0, len(runs), 20):
            if first >= len(runs) // 2:  # in among them
                server.send(guarded_run(tool_fails=True, start=time.time()))
            server.export("traces", b"".join(runs[first : first + 20])).raise_for_status()
        server.send([one for _ in range(30) for one in guarded_run(service="last", tool_fails=True, start=now)])
        eventually(lambda: any(one["service"] == "last" for one in server.get("incidents")))

        (incident,) = [one for one in server.get("incidents") if one["service"] == "shop"]
        assert (incident["failure"], incident["target"]) == ("tool_errors", "search")
        assert server.get("spend", by="service", service="shop")[0]["runs"] == len(runs) + 50
        assert server.get(f"explain/{incident['id']}")
        assert server.get(f"incidents/{incident['id']}/series")
        assert server.get("traffic", service="shop")
        page = console(server)
        for path in ("/", "/runs", "/costs", "/incidents", f"/incidents/{incident['id']}"):
            assert "shop" in page(path)
        assert megabytes(server.process, peak=True) < 400  # what docs/benchmarks.md says to give a busy supervisor


def test_the_oldest_runs_make_room_and_one_run_counts_only_so_many_tools(monkeypatch):
    monkeypatch.setattr(aggregator, "_TALLIES_A_RUN", 10)
    monkeypatch.setattr(aggregator, "RECENT", 1)
    seen, ids = aggregator.RunAggregator(BUILT_IN, Baseline()), []
    seen.allow(100)
    for number in range(100):
        spans = run_of_tools([f"{number}-{call}" for call in range(A_RUN)])
        ids.append(spans[-1].run_id)
        for one in spans:
            seen.add_span(one, START)
        seen.advance(START)
    assert 5 <= sum(map(seen.knows, ids)) <= 1000 // (2 * A_RUN)
    assert seen.knows(ids[-1])

    for one in run_of_tools([str(call) for call in range(600)]):
        seen.add_span(one, START)
    _, (run,), _ = seen.advance(START)
    assert sum(key.measure.endswith("/tool") for key in run.tallies) == 1000
    assert Key("run_failures/run", "answer") in run.tallies


def test_names_seen_once_do_not_keep_a_real_tool_from_being_learned():
    baseline = Baseline()
    for number in range(2000):
        baseline.add(f"made up {number}", 1.0, START)
    assert len(baseline.series) <= 1000
    for _ in range(BLOCK):
        baseline.add("real", 1.0, START + 60)
    assert baseline.mean("real") == 1.0


def test_a_run_that_is_kept_holds_its_settings_and_leases_but_no_conversation():
    stamp = {
        "output.value": "x" * 10**6,
        "messages": ["hello"] * 10**4,
        "region": "eu",
        names.TREATED: "a," * 200 + "b",
    }
    seen = aggregator.RunAggregator(BUILT_IN, Baseline())
    for one in guarded_run(stamp=stamp):
        seen.add_span(one, START)
    _, (run,), _ = seen.advance(START)
    assert len(repr(run)) < 5000
    assert run.attributes["region"] == "eu" and run.lists(names.TREATED, "b")
