"""`reknit demo --scenario coding`"""

import time
from contextlib import suppress
from dataclasses import dataclass

import typer
from pydantic import TypeAdapter

from reknit.cli.common import fail, print_json
from reknit.cli.views import rewind
from reknit.cli.views.screen import Screen
from reknit.demo.coding.scenario import FIXES, CodingDemo, seeded_demo
from reknit.demo.harness.processes import DemoError
from reknit.protocol.roles import token_variable
from reknit.rewind.errors import RewindError
from reknit.rewind.records import Fork, Reliability, Timeline


@dataclass(frozen=True, slots=True)
class CodingDemoResult:
    """What the coding demo showed, as `--json` prints it."""

    reliability: Reliability
    timeline: Timeline
    forks: list[Fork]


def coding_demo(*, watch: bool, as_json: bool) -> None:
    """Run the coding demo, and print each step of it."""
    typer.echo(
        "A planner, a coder, a tester and a reviewer take 24 small tasks. The models are simulated; "
        "the graph, its checkpoints and the tests are real.\nThe tasks run first, each with its tests...",
        err=as_json,
    )
    try:
        with seeded_demo() as demo:
            shown = _tell(demo, quietly=as_json)
            if as_json:
                print_json(TypeAdapter(CodingDemoResult).dump_python(shown, mode="json"))
            if watch:
                _stay(demo, shown.timeline.thread_id, err=as_json)
    except (DemoError, RewindError) as error:
        fail(error)
    if not all(fork.verdict.passed for fork in shown.forks):
        fail("A fork did not pass.")


def _tell(demo: CodingDemo, *, quietly: bool) -> CodingDemoResult:
    def tell(heading: str, found: Reliability | Timeline | Fork) -> None:
        if not quietly:
            Screen().heading(f"== {heading} ==")
            rewind.show(found)

    table = demo.rewind.reliability()
    tell("How reliable the crew is", table)
    thread = min((run.thread_id for run in table.runs if run.passed is False), default=None)
    if thread is None:
        raise DemoError("No run failed, so there is nothing to rewind.")
    timeline = demo.rewind.timeline(thread)
    tell(f"One that failed: {timeline.state['task']}", timeline)
    forks = []
    for name, change in FIXES.items():
        forks.append(demo.rewind.fork(thread, "coder", change, only_node=True))
        tell(f"What if the coder had {name}?", forks[-1])
    return CodingDemoResult(table, timeline, forks)


def _stay(demo: CodingDemo, thread: str, *, err: bool) -> None:
    sandbox = demo.sandbox
    tokens = " ".join(f"{token_variable(role)}={sandbox.tokens[role]}" for role in ("agent", "operator"))
    typer.echo(
        f"\nThe console is at {sandbox.url}, and takes the operator token below. To search for the fix yourself:\n\n"
        f"  export REKNIT_URL={sandbox.url} {tokens}\n"
        f"  reknit rewind {thread} --config {sandbox.folder / 'reknit.yaml'} --search --model gpt-4o "
        "--prompt coder=guardrail\n\nCtrl-C ends the demo.",
        err=err,
    )
    with suppress(KeyboardInterrupt):
        while True:
            sandbox.check()
            time.sleep(1)
