"""`reknit runs ID --audit`: the checkpoints on this machine against the spans that report them."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import typer

from reknit.cli.common import connected, fail, plain, print_json, segment
from reknit.client.api import ApiError
from reknit.guard.plans.entries import Saved
from reknit.guard.plans.files import recorded_checkpoints
from reknit.protocol import plan_names
from reknit.protocol.roles import home

Json = dict[str, Any]


def audit_run(id: str, url: str | None, as_json: bool) -> None:
    """Exits with 1 if they differ."""
    with connected(url) as api:
        try:
            detail = api.get(f"/api/v1/runs/{segment(id)}")
        except ApiError as error:
            if error.status != 404 or not _local(id.strip().lower())[0]:
                raise
            detail = {"run": {"id": id.strip().lower()}, "spans": []}  # none of its telemetry arrived
    run_id = detail["run"]["id"]
    made, restored = _local(run_id)
    created, rolled_back = (
        [span["attributes"] for span in detail["spans"] if span["name"] == name]
        for name in (plan_names.CHECKPOINT_CREATED, plan_names.CHECKPOINT_RESTORED)
    )
    differences = [*_of_checkpoints(made, created), *_of_rollbacks(restored, rolled_back)]
    elsewhere = sum(not _is_local(found) for found in created)
    if as_json:
        counts = {"checkpoints": len(made), "rollbacks": len(restored), "not_compared": elsewhere}
        print_json({"run_id": run_id, **counts, "differences": differences})
    else:
        for difference in differences:
            typer.echo(plain(f"{difference['checkpoint']}: {difference['problem']}"))
        verdict = f"Differences: {len(differences)}." if differences else "The evidence agrees."
        typer.echo(f"Recorded in {home()}: checkpoints {len(made)}, rollbacks {len(restored)}. {verdict}")
        if elsewhere:
            typer.echo(f"Not compared, being kept by LangGraph or only in memory: {elsewhere}.")
    if differences:
        raise typer.Exit(1)


def _local(run_id: str) -> tuple[list[Saved], list[str | None]]:
    try:
        return recorded_checkpoints(run_id)
    except (sqlite3.Error, msgspec.DecodeError, OSError) as error:
        fail(f"The journals in {home()} cannot be read: {error}")


def _is_local(span: Json) -> bool:
    return span.get(plan_names.CHECKPOINT_STORE) == "local"


def _of_checkpoints(made: list[Saved], spans: list[Json]) -> Iterator[Json]:
    reported = {span.get(plan_names.CHECKPOINT_ID): span for span in spans if _is_local(span)}
    for saved in made:
        if (span := reported.pop(saved.id, None)) is None:
            yield {"checkpoint": saved.id, "problem": f"{saved.label!r} is on this machine, but has no span"}
            continue
        usd = saved.spent.get("usd")
        for what, here, there in (
            ("label", saved.label, span.get(plan_names.CHECKPOINT_LABEL)),
            ("plan step", saved.step, span.get(plan_names.STEP)),
            ("spend", usd, span.get(plan_names.CHECKPOINT_SPEND, usd)),
        ):
            if here != there:
                yield {"checkpoint": saved.id, "problem": f"its {what} is {here!r} here, and {there!r} in its span"}
    for id, span in reported.items():
        label = span.get(plan_names.CHECKPOINT_LABEL)
        yield {"checkpoint": id, "problem": f"{label!r} has a span, but is not on this machine"}


def _of_rollbacks(restored: list[str | None], spans: list[Json]) -> Iterator[Json]:
    here = Counter(id or "start" for id in restored)
    there = Counter(
        str(span.get(plan_names.CHECKPOINT_ID))
        for span in spans
        if plan_names.RESUMED not in span and (_is_local(span) or span.get(plan_names.CHECKPOINT_ID) in here)
    )
    for id in here.keys() | there.keys():
        if here[id] != there[id]:
            yield {"checkpoint": id, "problem": f"rollbacks to it: {here[id]} here, and {there[id]} in spans"}
