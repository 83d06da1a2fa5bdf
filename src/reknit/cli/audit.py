"""`reknit runs ID --audit`: the checkpoints on this machine against the spans that report them."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import typer

from reknit.cli.common import connected, fail, plain, print_json
from reknit.client.api import ApiError
from reknit.guard.plans.entries import CheckpointSaved
from reknit.guard.plans.files import recorded_checkpoints
from reknit.protocol import plan_names
from reknit.protocol.records import Attributes, Span
from reknit.protocol.roles import home


@dataclass(frozen=True, slots=True)
class _Difference:
    checkpoint: str | None
    problem: str


def audit_run(id: str, url: str | None, as_json: bool) -> None:
    """Compare a run's checkpoints with its spans, and exit with 1 if they differ."""
    run_id, spans = _reported(id, url)
    made, restored = _local(run_id)
    created = [span.attributes for span in spans if span.name == plan_names.CHECKPOINT_CREATED]
    rolled_back = [span.attributes for span in spans if span.name == plan_names.CHECKPOINT_RESTORED]
    differences = [*_of_checkpoints(made, created), *_of_rollbacks(restored, rolled_back)]
    elsewhere = sum(not _is_local(found) for found in created)
    if as_json:
        counts = {"checkpoints": len(made), "rollbacks": len(restored), "not_compared": elsewhere}
        print_json({"run_id": run_id, **counts, "differences": msgspec.to_builtins(differences)})
    else:
        for difference in differences:
            typer.echo(plain(f"{difference.checkpoint}: {difference.problem}"))
        verdict = f"Differences: {len(differences)}." if differences else "The evidence agrees."
        typer.echo(f"Recorded in {home()}: checkpoints {len(made)}, rollbacks {len(restored)}. {verdict}")
        if elsewhere:
            typer.echo(f"Not compared, being kept by LangGraph or only in memory: {elsewhere}.")
    if differences:
        raise typer.Exit(1)


def _reported(id: str, url: str | None) -> tuple[str, tuple[Span, ...]]:
    """The run's id, and the spans that the supervisor has of it."""
    with connected(url) as api:
        try:
            detail = api.run(id)
        except ApiError as error:
            run_id = id.strip().lower()
            made, _ = _local(run_id) if error.status == 404 else ([], [])
            if not made:
                raise
            return run_id, ()  # none of its telemetry arrived
    return detail.run.id, detail.spans


def _local(run_id: str) -> tuple[list[CheckpointSaved], list[str | None]]:
    try:
        return recorded_checkpoints(run_id)
    except (sqlite3.Error, msgspec.DecodeError, OSError) as error:
        fail(f"The journals in {home()} cannot be read: {error}")


def _is_local(span: Attributes) -> bool:
    return span.get(plan_names.CHECKPOINT_STORE) == "local"


def _of_checkpoints(made: list[CheckpointSaved], spans: list[Attributes]) -> Iterator[_Difference]:
    reported = {span.get(plan_names.CHECKPOINT_ID): span for span in spans if _is_local(span)}
    for saved in made:
        span = reported.pop(saved.id, None)
        if span is None:
            yield _Difference(saved.id, f"{saved.label!r} is on this machine, but has no span")
            continue
        usd = saved.spent.get("usd")
        for what, here, there in (
            ("label", saved.label, span.get(plan_names.CHECKPOINT_LABEL)),
            ("plan step", saved.step, span.get(plan_names.STEP)),
            ("spend", usd, span.get(plan_names.CHECKPOINT_SPEND, usd)),
        ):
            if here != there:
                yield _Difference(saved.id, f"its {what} is {here!r} here, and {there!r} in its span")
    for id, span in reported.items():
        label = span.get(plan_names.CHECKPOINT_LABEL)
        yield _Difference(id, f"{label!r} has a span, but is not on this machine")


def _of_rollbacks(restored: list[str | None], spans: list[Attributes]) -> Iterator[_Difference]:
    here = Counter(id or "start" for id in restored)
    there = Counter(
        str(span.get(plan_names.CHECKPOINT_ID))
        for span in spans
        if plan_names.RESUMED not in span and (_is_local(span) or span.get(plan_names.CHECKPOINT_ID) in here)
    )
    for id in here.keys() | there.keys():
        if here[id] != there[id]:
            yield _Difference(id, f"rollbacks to it: {here[id]} here, and {there[id]} in spans")
