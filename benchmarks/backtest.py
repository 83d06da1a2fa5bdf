"""The time and memory that `reknit backtest` takes on a million made-up spans, and what it finds in Azure's traffic.

Run as `python -m benchmarks.backtest [size [SHAPE...] | azure]`. The second needs REKNIT_SHARED.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from random import Random

from reknit.backtest.recording import Recording
from reknit.backtest.replay import Replay
from reknit.backtest.report import WouldBeIncident
from reknit.config.load import parse_config
from reknit.config.model import Config
from reknit.suggest.document import as_yaml
from reknit.suggest.suggestion import suggest
from testkit.files import otlp_json
from testkit.recorded_traffic import azure_traffic, traffic
from testkit.telemetry import START

SPANS = int(os.environ.get("SPANS", 1_000_000))
SHAPES = {
    "guarded, a day, in order": {"guarded": True, "seconds": 86_400, "shuffled": False},
    "unguarded, a day, shuffled": {"guarded": False, "seconds": 86_400, "shuffled": True},
    "unguarded, a month, shuffled": {"guarded": False, "seconds": 30 * 86_400, "shuffled": True},
}
FAULTS = {"none": {}, "60% of calls fail": {"failing": (0.5, 0.6)}, "prompts 10 times larger": {"swollen": (0.7, 1)}}


def write(path: Path, *, guarded: bool, seconds: float, shuffled: bool) -> None:
    """Runs of three spans, as OTLP JSON. The tool fails in a hundredth of them, in the middle."""
    templates = {}
    for fails in (False, True):
        spans = traffic(1, guarded=guarded, failing=[0] * fails)
        request = json.loads(otlp_json(spans))
        written = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
        for index, one in enumerate(written):
            text = json.dumps(one, separators=(",", ":")).replace("%", "%%").replace(spans[0].trace_id, "%(run)032x")
            for other, span in enumerate(spans):
                text = text.replace(span.span_id, f"{other + 1}%(run)015x")
            text = re.sub(rf'"{int(START)}(\d{{9}})"', r'"%(start)d\1"', text)
            templates[fails, index] = re.sub(rf'"{int(START) + 1}(\d{{9}})"', r'"%(next)d\1"', text)
        written[:] = ["SPANS"]
    head, tail = json.dumps(request).split('"SPANS"')
    order = list(range(SPANS))
    if shuffled:
        Random(0).shuffle(order)

    def span_text(number: int) -> str:
        way = number // 3 * 3 / SPANS
        start = START + way * seconds
        return templates[0.5 <= way < 0.51, number % 3] % {"run": number // 3 + 1, "start": start, "next": start + 1}

    with path.open("w") as file:
        for first in range(0, SPANS, 500):
            file.write(head + ",".join(map(span_text, order[first : first + 500])) + tail + "\n")


def reknit(folder: str, *arguments: str) -> tuple[dict, float, float]:
    """A command's JSON, its processor time in seconds, and its peak memory in MB."""
    command = [sys.executable, "-m", "reknit", *arguments, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder) as process:
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return json.loads(output), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def size(*chosen: str) -> None:
    print("| Spans | File | Processor time | Peak memory | Incidents |\n|---|---|---|---|---|")
    for name, shape in SHAPES.items():
        if chosen and not any(part in name for part in chosen):
            continue
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "spans.jsonl")
            write(path, **shape)
            report, seconds, memory = reknit(folder, "backtest", str(path))
            found = ", ".join(one["failure"] for one in report["incidents"])
            file = f"{path.stat().st_size / 1e6:.0f} MB"
        print(f"| {report['spans']:,}: {name} | {file} | {seconds:.0f} s | {memory:.0f} MB | {found} |", flush=True)


def azure() -> None:
    print("| Traffic | Planted | By default | With what `suggest` wrote for the same traffic |\n|---|---|---|---|")
    for name in ("code", "conv"):
        for fault, planted in FAULTS.items():
            spans = azure_traffic(Path(os.environ["REKNIT_SHARED"]), name, **planted)
            began = spans[int(min(planted.values(), default=[0])[0] * len(spans))].start
            with closing(Recording(spans, Config().all_measures())) as recording:
                (service,) = suggest(recording)  # which backtests the default configuration
                by_default = _described([*service.incidents, *service.chronic_incidents], began)
                suggested = _described(Replay(recording, parse_config(as_yaml([service]))).run().incidents, began)
            print(f"| {name}, {len(spans):,} requests | {fault} | {by_default} | {suggested} |", flush=True)


def _described(incidents: list[WouldBeIncident], began: float) -> str:
    return ", ".join(f"`{one.failure}` after {one.opened_at - began:.0f} s" for one in incidents) or "none"


if __name__ == "__main__":
    {"size": size, "azure": azure}[sys.argv[1] if sys.argv[1:] else "size"](*sys.argv[2:])
