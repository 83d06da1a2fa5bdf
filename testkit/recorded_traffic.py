"""A service's past as spans: made up, or with the times and sizes of Azure's public request traces."""

import gzip
import json
from dataclasses import replace
from datetime import UTC, datetime
from random import Random

from reknit.protocol import names
from testkit.files import otlp_json, tool_call
from testkit.telemetry import START, genai_call, guarded_run, span


def traffic(runs=300, *, failing=range(0), swollen=range(0), guarded=False, every=2.0, start=START, **fields):
    """Runs of a model call and a search. In those numbered `failing` it fails, and in `swollen` the prompt is huge."""
    random = Random(0)
    spans = []
    for number in range(runs):
        at = start + number * every
        tokens = random.randrange(800, 1200) * (20 if number in swollen else 1)
        if guarded:
            spans += guarded_run(start=at, tool_fails=number in failing, tokens=tokens, cost=tokens / 1e5, **fields)
            continue
        root = span("answer", {names.OPERATION: "invoke_agent"}, start=at, **fields)
        search = tool_call(root, "search", {"query": number}, "found", error=number in failing, duration=0.25)
        spans += [genai_call(root, sent=tokens, duration=0.5), search, root]
    return spans


def azure_traffic(shared, name, *, failing=(0, 0), swollen=(0, 0)):
    """Each request as a trace of one call. A fault is planted between two shares of the way through the requests."""
    with gzip.open(shared / f"data/azure_llm_traffic/{name}.jsonl.gz") as file:
        rows = [json.loads(line) for line in file]
    random = Random(0)
    spans = []
    for number, row in enumerate(rows):
        way = number / len(rows)
        start = datetime.fromisoformat(row["TIMESTAMP"][:26]).replace(tzinfo=UTC).timestamp()
        sent = int(row["ContextTokens"]) * (10 if swollen[0] <= way < swollen[1] else 1)
        received = int(row["GeneratedTokens"])
        # The traces have no latency, so it is simulated from the answer's length.
        call = genai_call(sent=sent, received=received, service=name, start=start, duration=0.3 + received / 50)
        if failing[0] <= way < failing[1] and random.random() < 0.6:
            call = replace(genai_call(sent=None, received=None, service=name, start=start), error=True, message="503")
        spans.append(call)
    return spans


def write_spans(path, spans):
    """As the Collector's file exporter would: a batch to a line."""
    by_scope = {}
    for one in spans:
        by_scope.setdefault(one.scope, []).append(one)
    batches = (some[first : first + 500] for some in by_scope.values() for first in range(0, len(some), 500))
    path.write_bytes(b"".join(map(otlp_json, batches)))
    return str(path)
