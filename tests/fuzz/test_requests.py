"""Spoilt requests to a real supervisor. What it accepts must be stored, read again and shown."""

import json
import time
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import note

from reknit.evidence import dialects
from reknit.protocol import names
from reknit.protocol.records import Event, Log
from testkit.files import agent_run, batch
from testkit.helpers import eventually
from testkit.serving import PROTOBUF
from testkit.telemetry import as_json, guarded_run, logs_request, metrics_request, new_id, span, traces_request
from tests.fuzz.mutations import NUMBERS, TEXTS, damaged, fuzz, spoilt
from tests.fuzz.supervised import answered, assert_no_crash

WEBHOOKS = json.loads((Path(__file__).parents[1] / "signoz/recorded/webhooks.json").read_text())
PULL = {
    "agent": "a1",
    "service": "shop",
    "environment": "default",
    "version": "1",
    "revision": "",
    "wait": False,
    "applied": ["L1"],
    "runs_started": 3,
    "runs_open": 1,
    "leaving": False,
    "warnings": ["careful"],
    "starts": [{"run_id": "ab" * 8, "name": "answer", "session": "s1", "holdouts": {"L1": 0.2}}],
    "spent": {"s1": {"usd": 0.5}},
}
QUESTION = {"service": "shop", "environment": "default", "tool": "pay", "arguments": {"usd": 5}, "explanation": "Why"}
QUESTION |= {"run_id": "ab" * 8, "run_name": "answer", "trace_id": "ab" * 16, "goal": "Pay", "steps": ["pay"]}
QUESTION |= {"score": 0.5, "timeout": 60}
STEP = {"tool": "pay", "times": 2, "require": "args.usd < 9", "adds": {"usd": "args.usd"}}
CHECK = {"plan": {"goal": "Pay", "steps": [STEP], "totals": {"usd": 9}}, "tool": "pay", "arguments": {"usd": 5}}
CHECK |= {"progress": {"used": {"pay": 1}, "done": {"pay": 1}, "totals": {"usd": 5}, "violations": 0}}
CURE = {"break_circuit": {"for": "10m"}}
BODIES = [
    ("agent", "/api/v1/plans/check", CHECK),
    ("agent", "/api/v1/plans/background", {"run_id": "ab" * 8, "trace_id": "ab" * 16, "spans_services": True}),
    ("operator", "/api/v1/cures", {"cure": CURE, "service": "shop", "failure": "tool_errors", "target": "search"}),
    ("operator", "/api/v1/silences", {"failure": "slow_calls", "service": "shop", "environment": "a", "lasting": "1m"}),
    ("viewer", "/api/v1/ask", {"question": "What broke?", "history": [{"question": "And?", "answer": "Nothing."}]}),
    ("viewer", "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "x", "arguments": {}}}),
]


def _strings(node):
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | tuple | list | frozenset):
        for item in node.items() if isinstance(node, dict) else node:
            yield from _strings(item)


def words_of(*modules):
    return sorted(
        {word for one in modules for key, item in vars(one).items() if key.isupper() for word in _strings(item)}
    )


# Every attribute that something reads, and the words that make a span a call of some kind.
WORDS = words_of(dialects, names)
KEYS = [word for word in WORDS if "." in word]
KINDS = [
    *({names.KIND: kind, names.RUN_ID: "ab" * 8} for kind in ("run", "model", "tool", "score")),
    *({names.OPERATION: operation} for operation in ("chat", "execute_tool", "invoke_agent")),
    *({"openinference.span.kind": kind} for kind in ("LLM", "TOOL", "AGENT")),
    {"traceloop.span.kind": "tool"},
    {},
]
SENDABLE = [one for one in TEXTS + NUMBERS if one != "\ud800" and not (isinstance(one, int) and abs(one) >= 2**63)]
SENDABLE += [2**63 - 1, True, b"\xff", [], ["a", 1], {"a": {"b": 1}}, "gpt-4o", 1000]
SENDABLE += [json.loads("[" * 40 + "]" * 40), '{"model": 5, "error": [1]}']


def odd_run(rng):
    root = span(start=time.time() - 5)
    spans = []
    for number in range(6):
        attributes = {names.REQUEST_MODEL: "gpt-4o", names.INPUT_TOKENS: 9, names.OUTPUT_TOKENS: 9, **rng.choice(KINDS)}
        if names.RUN_ID in attributes:
            attributes[names.RUN_ID] = root.span_id
        chosen = {key: rng.choice(SENDABLE) for key in rng.sample(KEYS, 8)}
        note(f"{attributes} " + str({key: f"{value!a:.20}" for key, value in chosen.items()}))
        fields = {"error": rng.random() < 0.3, "events": (Event("exception", root.start, chosen),)}
        where = {"parent": root} if number else {"trace_id": root.trace_id, "span_id": root.span_id}
        spans.append(span("odd", attributes | chosen, start=root.start, **where, **fields))
    return spans


def show(server, *paths):
    for path in paths:
        path = path if path.startswith("/") else f"/api/v1/{path}"
        assert answered(server, "GET", path, "viewer").status_code in (200, 404), path


def show_run(server, run_id):
    run_id = quote(run_id, safe="")
    show(server, f"runs/{run_id}", f"explain/{run_id}", f"/runs/{run_id}")


def still_detects(server):
    """Nothing that came before has stuck in the feed."""
    fields = {"service": "afterwards", "start": time.time()}
    server.send([one for _ in range(60) for one in guarded_run(tool_fails=True, **fields)])
    eventually(lambda: assert_no_crash(server) or "afterwards" in str(server.get("incidents")))
    show(server, "runs?limit=100000", "search", "status", "cures", "approvals", "spend?by=model", "spend?by=session")
    show(server, "/", "/runs", "/costs", "/approvals", "/incidents", "/metrics")


def test_otlp_is_stored_or_refused_and_poisons_nothing(server):
    @fuzz(25)
    def check(rng):
        spans = rng.choice([guarded_run(start=time.time(), stamp={names.SESSION: "s1"}), agent_run(1)])
        log = Log(service="shop", time=time.time(), body="refused", trace_id=spans[0].trace_id, attributes={"a": [1]})
        signal, request = rng.choice(
            [("traces", batch(spans))] * 4 + [("logs", logs_request([log])), ("metrics", metrics_request())]
        )
        if rng.random() < 0.3:
            body = {"content": damaged(rng, request.SerializeToString()), "headers": {"Content-Type": PROTOBUF}}
        else:
            body = {"content": spoilt(rng, json.loads(as_json(request)))}
        if answered(server, "POST", f"/v1/{signal}", "agent", **body).is_success:
            show_run(server, spans[0].trace_id)

    check()
    still_detects(server)


def test_any_value_of_any_dialects_attribute_is_stored(server):
    @fuzz(12)
    def check(rng):
        spans, sound = odd_run(rng), guarded_run()
        content = traces_request(spans + sound).SerializeToString()
        reply = answered(server, "POST", "/v1/traces", "agent", content=content, headers={"Content-Type": PROTOBUF})
        assert (reply.status_code, server.get(f"runs/{sound[0].run_id}")["run"]["spans"]) == (200, 3)
        show_run(server, spans[0].trace_id)

    assert len(KEYS) > 80
    check()
    still_detects(server)


def test_pulls_alerts_and_questions_are_taken_or_refused(server):
    @fuzz(45)
    def check(rng):
        alerts = json.loads(json.dumps(rng.choice(list(WEBHOOKS.values()))))
        alerts["alerts"][0]["fingerprint"] = question = new_id()
        role, path, document, shown = rng.choice(
            [
                ("agent", "/api/v1/leases/pull", PULL | {"agent": rng.choice("abc")}, "status"),
                ("webhook", "/webhooks/signoz", {"alerts": alerts["alerts"][:1]}, "incidents"),
                ("agent", "/api/v1/approvals", QUESTION | {"id": question}, "approvals?limit=2"),
            ]
        )
        note(path)
        if answered(server, "POST", path, role, content=spoilt(rng, document)).is_success:
            show(server, shown)
            answer = spoilt(rng, {"note": "No", "result": {"id": 1}})
            if path.endswith("approvals"):
                show(server, f"/approvals/{question}")
                answered(server, "POST", f"{path}/{question}/reject", "operator", content=answer)
                show(server, shown)

    for depth in (190, 300):  # stored, and then too deep to print, it would take the whole list with it
        deep = json.loads('{"a":' * depth + "1" + "}" * depth)
        answered(server, "POST", "/api/v1/approvals", "agent", json=QUESTION | {"id": new_id(), "arguments": deep})
    check()
    still_detects(server)


@pytest.mark.parametrize("server", ["postgresql"], indirect=True)  # the stricter about text
def test_the_other_bodies_are_taken_or_refused(server):
    server.send(guarded_run(start=time.time()))
    example = {"string": "shop", "integer": 5, "number": 5}
    tools = [
        (
            "viewer",
            f"/api/v1/tools/{tool['name']}",
            {
                key: example.get(schema.get("type"), "shop")
                for key, schema in tool["input_schema"]["properties"].items()
            },
        )
        for tool in server.get("tools")
    ]

    @fuzz(60)
    def check(rng):
        role, path, document = rng.choice(BODIES * 2 + tools)
        note(path)
        answered(server, "POST", path, role, content=spoilt(rng, document), headers={"Accept": "*/*"})
        if role == "operator":
            show(server, "cures")

    check()
    still_detects(server)
