"""Spans whose parents form a ring, or a chain far deeper than any stack."""

import time
from dataclasses import replace

import pytest

from reknit.evidence import repeats
from reknit.evidence.embedded import writer
from reknit.evidence.repeats import MAX_OVERLAP
from reknit.protocol import names
from testkit.exporting import console
from testkit.helpers import eventually
from testkit.serving import in_process
from testkit.telemetry import START, genai_call, guarded_run, span, traces_request
from tests.evidence.sources import embedded

DEPTH = 5000
STEP = {names.OPERATION: "invoke_agent"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REKNIT_HOME", str(folder))
        with in_process(folder) as served:
            yield served


def chain(length, link):
    spans = [link(None)]
    while len(spans) < length:
        spans.append(link(spans[-1]))
    return spans


def ring(spans):
    return [replace(spans[0], parent_id=spans[-1].span_id), *spans[1:]]


def step(parent):
    return span("step", STEP, parent=parent, error=True)


def guarded_ring():
    tool, model, run = guarded_run()
    return ring([run, replace(tool, parent_id=run.span_id), replace(model, parent_id=tool.span_id)])


TREES = {
    "its own parent": lambda: ring(chain(1, step)),
    "a ring of two": lambda: ring(chain(2, step)),
    "a ring through the guard's run": guarded_ring,
    "a ring of model calls": lambda: ring(chain(3, genai_call)),
    "a long ring": lambda: ring(chain(DEPTH, step)),
    "a deep chain of failures": lambda: chain(DEPTH, step),
    "a deep chain of model calls, leaf first": lambda: chain(DEPTH, genai_call)[::-1],
}


@pytest.mark.parametrize("shape", TREES)
def test_it_is_stored_listed_shown_and_explained(server, shape):
    spans = TREES[shape]()
    for first in range(0, len(spans), 512):
        server.export("traces", traces_request(spans[first : first + 512])).raise_for_status()
    run_id = spans[0].run_id
    assert [run["spans"] for run in server.get("runs") if run["id"] == run_id] == [len(spans)]
    assert {one["span_id"] for one in server.get(f"runs/{run_id}")["spans"]} == {one.span_id for one in spans}
    assert server.get(f"explain/{run_id}")["facts"]
    assert spans[0].name in console(server)(f"/runs/{run_id}")


def test_detection_goes_on_past_them(server):
    server.send([*guarded_ring(), *ring(chain(3, genai_call))])
    server.send([one for _ in range(30) for one in guarded_run(service="desk", tool_fails=True, start=time.time())])
    eventually(lambda: any(one["service"] == "desk" for one in server.get("incidents")))


def test_each_batch_of_a_huge_trace_reads_back_only_so_much_of_it(monkeypatch):
    root = span("agent", STEP, duration=9999)
    calls = [genai_call(root, start=START + number, duration=5000, sent=number) for number in range(MAX_OVERLAP + 500)]
    with embedded() as store:
        store.send([root, *calls])
        read, read_span = [], writer.read_span
        monkeypatch.setattr(writer, "read_span", lambda record: read.append(record) or read_span(record))
        store.send(
            [genai_call(calls[-1], instrumentor="another", sent=len(calls) - 1), genai_call(root, start=START + 2000)]
        )
        assert len(read) == MAX_OVERLAP
        detail = store.evidence.run(root.trace_id)
    assert detail.run.model_calls == detail.spans[0].attributes[names.RUN_MODEL_CALLS] == len(calls) + 1


@pytest.mark.parametrize("stagger", [0, 0.01])
def test_overlapping_calls_from_two_instrumentors_are_not_compared_in_pairs(monkeypatch, stagger):
    root = span("agent", STEP, duration=9999)
    reports = [
        genai_call(root, start=START + number * stagger, duration=5000, instrumentor=instrumentor)
        for number in range(1000)
        for instrumentor in ("one", "another")
    ]
    compared, within = [], repeats._within
    monkeypatch.setattr(repeats, "_within", lambda *pair: compared.append(pair) or within(*pair))
    with embedded() as store:
        store.send([root, *reports])
        assert store.evidence.run(root.trace_id).run.model_calls == 1000
    assert len(compared) <= 4 * len(reports)
