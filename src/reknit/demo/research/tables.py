"""Incidents and runs, as the API gives them, turned into things to look at."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Final, get_args

from rich import box
from rich.table import Table
from rich.text import Text

from reknit.common.figures import dollars, elapsed, percent
from reknit.demo.research.faults import Fault
from reknit.demo.research.keys import KEYS
from reknit.presentation.incident_status import incident_status
from reknit.protocol.records import RunSummary
from reknit.store.incidents import Incident, Side, StageName

_BAR: Final = 30

_HEIGHTS: Final = "▁▂▃▄▅▆▇█"


def verdict_style(incident: Incident) -> str:
    """The style of an incident's verdict, which is green only while the incident's status is good."""
    return f"bold {incident_status(incident).terminal_style}"


def _status(incident: Incident) -> Text:
    status = incident_status(incident)
    return Text(status.text, status.terminal_style)


def sides(incident: Incident) -> dict[str, Side | None]:
    """The figures before the cure, in its holdout, and with it."""
    if not incident.treatments:
        return {"before": incident.before, "holdout": None, "after": None}
    applied = incident.treatments[-1]
    judgement = applied.judgement
    return {"before": incident.before_cure(applied), "holdout": judgement.holdout, "after": judgement.treated}


def traffic(runs: Sequence[RunSummary], width: int) -> Table:
    """A column for each of the latest runs."""
    runs = runs[-width:]
    grid = Table.grid(padding=(0, 2))
    if not runs:
        return grid
    marks = Text.assemble(*(("▪", "green") if run.status == "ok" else ("x", "bold red") for run in runs))
    failing = fmean(run.status != "ok" for run in runs)
    grid.add_row(Text("runs", "dim"), marks, f"{percent(failing)} fail")
    tokens = [run.input_tokens for run in runs]
    grid.add_row(Text("tokens", "dim"), _sparkline(tokens, "cyan"), f"{max(tokens):,} at most")
    costs = [run.cost_usd for run in runs if run.cost_usd is not None]
    if len(costs) == len(runs):
        grid.add_row(Text("cost", "dim"), _sparkline(costs, "magenta"), f"{dollars(fmean(costs))} a run")
    return grid


def _sparkline(values: Sequence[float], style: str) -> Text:
    top = max(values) or 1
    return Text("".join(_HEIGHTS[round(value / top * (len(_HEIGHTS) - 1))] for value in values), style)


def fault_table(faults: Mapping[str, Fault], on: frozenset[str], incidents: Sequence[Incident], *, keys: bool) -> Table:
    """A row for each fault, with how far the supervisor has got with it."""
    latest = {incident.failure: incident for incident in incidents}
    stages = get_args(StageName)
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 1), header_style="dim")
    table.add_column("")
    table.add_column("")
    for stage in stages:
        table.add_column(stage, justify="center")
    table.add_column("")
    for key, name in zip(KEYS, faults, strict=False):
        incident = latest.get(name)
        reached = {stage.name for stage in incident.stages} if incident else set()
        table.add_row(
            Text.assemble((f"{key} " if keys else "", "cyan"), name),
            Text("on", "red") if name in on else Text("off", "dim"),
            *(Text("●", "cyan") if stage in reached else Text("·", "dim") for stage in stages),
            _status(incident) if incident else "",
        )
    return table


def trial(incident: Incident) -> Table:
    """The share of bad runs on each side, against the limit."""
    grid = Table.grid(padding=(0, 2))
    limit = min(_BAR - 1, round(incident.limit * _BAR))
    for (name, side), style in zip(sides(incident).items(), ("red", "yellow", "green"), strict=True):
        filled = round((side.share or 0) * _BAR) if side else 0
        bar = Text.assemble(("━" * filled, style), ("─" * (_BAR - filled), "dim"))
        grid.add_row(Text(name, "dim"), bar[:limit] + Text("┃") + bar[limit + 1 :], _share(side))
    grid.add_row("", Text(" " * limit + f"limit {percent(incident.limit)}", "dim"))
    return grid


def _share(side: Side | None) -> str:
    if side is None or side.share is None:
        return "-"
    return f"{percent(side.share)} of {side.units}" if side.units else "silent"


def summary(incidents: Sequence[Incident], injected_at: Mapping[str, float]) -> Table:
    """The final table: a row for each incident."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    table.add_column("Failure and cure", no_wrap=True)
    for heading in ("Before", "Holdout", "After", "Cured", "Judged"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Verdict", no_wrap=True)
    for incident in incidents:
        injected = injected_at.get(incident.id)

        table.add_row(
            Text.assemble(incident.failure, (f"\n {incident.cure or 'no cure'}", "dim")),
            *map(_share, sides(incident).values()),
            _between(injected, incident.cured_at),
            _between(incident.cured_at, incident.verdict_at),
            Text(incident.verdict, verdict_style(incident)) if incident.verdict else _status(incident),
        )
    return table


def _between(start: float | None, end: float | None) -> str:
    return "-" if start is None or end is None else elapsed(end - start)
