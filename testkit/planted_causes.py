"""Simulated incidents with a planted cause among decoys, and large traces to explain."""

import random
from collections.abc import Callable
from typing import Any

from reknit.evidence.dialects import translate
from reknit.evidence.protocol import RunDetail
from reknit.evidence.totals import assemble
from reknit.explain.contrast import ComparedRun, contrast
from reknit.protocol import names
from testkit.files import tool_call
from testkit.telemetry import START, genai_call, span

Draw = Callable[[random.Random, bool], Any]

# Each cause's attribute, and its value in a run that is, or is not, exposed to the fault.
CAUSES: dict[str, Draw] = {
    names.PROMPT_PREFIX + "answer": lambda rng, exposed: "v3" if exposed else rng.choice(["v1", "v2"]),
    names.REQUEST_MODEL: lambda rng, exposed: "small" if exposed else rng.choice(["large", "medium", "huge"]),
    names.VERSION: lambda rng, exposed: "2.4.0" if exposed else "2.3.9",
    "documents": lambda rng, exposed: rng.randint(13, 40) if exposed else rng.randint(1, 12),
}
DECOYS = 40


def incident(rng: random.Random, cause: str | None, runs: int, sick: float) -> list[ComparedRun]:
    """A third of the runs are exposed, and fail with the chance `sick`; the rest fail one time in twenty."""
    sizes = [rng.choice([2, 3, 5, 12, 50]) for _ in range(DECOYS // 2)]
    drawn = []
    for serial in range(runs):
        exposed = rng.random() < 1 / 3
        failed = rng.random() < (sick if exposed else 0.05)
        run = {key: draw(rng, exposed if key == cause else rng.random() < 1 / 3) for key, draw in CAUSES.items()}
        run |= {f"label{index}": f"value{rng.randrange(size)}" for index, size in enumerate(sizes)}
        run |= {f"number{index}": rng.lognormvariate(0, 1) for index in range(DECOYS // 2)}
        run |= {"ticket": f"T-{rng.getrandbits(40)}", "serial": serial}
        if cause:  # goes with the cause four times in five
            run["companion"] = exposed == (rng.random() < 0.8)
        if failed:
            run |= {names.ERROR_TYPE: "TimeoutError", names.RUN_LOOPED: True}
        if failed or serial % 20 == 0:  # set by the error handling, from which a few runs recover
            run["handed_to"] = "a person"
        drawn.append(ComparedRun(run, failed))
    return drawn


def accuracy(trials: int, runs: int, sick: float) -> tuple[float, float]:
    """The shares of planted causes that rank first, and of incidents without one in which none is named."""
    rng = random.Random(f"{runs} {sick}")
    first = 0
    silent = 0
    for _ in range(trials):
        cause = rng.choice(list(CAUSES))
        found = contrast(incident(rng, cause, runs, sick)).separators
        first += bool(found) and found[0].attribute == cause
        silent += not contrast(incident(rng, None, runs, sick)).separators
    return first / trials, silent / trials


def large_trace(size: int, nesting: float = 0.3) -> RunDetail:
    """Steps that nest with the chance `nesting`, each with a model call and a tool call that overlap."""
    rng = random.Random(size)
    spans = [parent := (root := span("answer", duration=float(size), error=True))]
    for number in range(size // 3):
        above = parent if rng.random() < nesting else root
        start = START + 3 * number
        spans.append(parent := span(f"step {number % 40}", parent=above, start=start, duration=size - 3.0 * number))
        spans.append(genai_call(parent, start=start, duration=2.0))
        ending = {"error": True, "message": "timed out"} if rng.random() < 0.1 else {}
        spans.append(tool_call(parent, f"tool{number % 9}", {"page": number}, str(number), start=start + 1, **ending))
    ((run, own),) = assemble(map(translate, spans))
    return RunDetail(run=run, spans=tuple(own), logs=())
