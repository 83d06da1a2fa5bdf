"""The five dashboards."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

from reknit.config.model import Config
from reknit.config.signoz import SigNoz
from reknit.evidence.signoz.filters import Filter, both, compiled
from reknit.evidence.signoz.queries import COUNT, GUARD_METRIC, SPANS, Json, metric, order, query, share
from reknit.guard.telemetry.spans import ATTEMPT
from reknit.measures import own_telemetry
from reknit.measures.definitions import Topic, live
from reknit.measures.modes import run_failures
from reknit.measures.predicates import ERROR, NAME, Not, Predicate, Test
from reknit.protocol import names
from reknit.provision.rules import heartbeats
from reknit.provision.scopes import Scoped, in_words, scoped_measures

_COLUMNS = 2
_WIDTH = 6
_HEIGHT = 6
_P95: Final = "p95(duration_nano)"
_TABLE_ROWS: Final = 20


@dataclass(frozen=True, slots=True)
class _Panel:
    title: str
    queries: Sequence[Json]
    unit: str = ""
    plugin: str = "TimeSeriesPanel"


def dashboards(config: Config, settings: SigNoz, owner: str) -> list[Json]:
    """The dashboards, as SigNoz's API takes them."""
    measured = defaultdict[Topic, list[_Panel]](list)
    for scoped in scoped_measures(config):
        measured[scoped.measure.topic].append(_measured(scoped))
    made = {
        "Agent fleet": [*_fleet(), *measured["fleet"]],
        "Token economics": [*_economics(), *measured["spending"]],
        "Recovery loop": [*_recovery()],
        "Signal integrity": [*_integrity(settings)],
        "Per-step reliability": [*measured["calls"], *_steps()],
    }
    return [_dashboard(title, panels, settings, owner) for title, panels in made.items()]


def _fleet() -> Iterator[_Panel]:
    runs = _spans(names.RUN)
    yield _chart("Runs", runs, SPANS, names.SERVICE, names.ENVIRONMENT)
    yield _chart("Run time, 95th percentile", runs, _P95, names.SERVICE, names.RUN_NAME, unit="ns")
    yield _chart("Processes that ran", runs, f"count_distinct({names.INSTANCE})", names.SERVICE, names.VERSION)
    stopped = _spans(names.RUN, Test(names.RUN_STOPPED, "exists"))
    yield _bars("Runs that the guard stopped", stopped, SPANS, names.SERVICE, names.RUN_STOPPED)


def _economics() -> Iterator[_Panel]:
    calls = _spans(names.MODEL_CALL)
    cost = f"sum({names.COST})"
    yield _bars("Spend by model, USD", calls, cost, names.REQUEST_MODEL)
    yield _bars("Spend by service, USD", calls, cost, names.SERVICE)
    yield _chart("Input tokens", calls, f"sum({names.INPUT_TOKENS})", names.REQUEST_MODEL)
    yield _chart("Output tokens", calls, f"sum({names.OUTPUT_TOKENS})", names.REQUEST_MODEL)
    yield _chart("Input tokens read from a cache", calls, f"sum({names.CACHE_READ_TOKENS})", names.REQUEST_MODEL)
    priced = _spans(names.RUN, Test(names.RUN_COST, "exists"))
    yield _chart("Mean cost of a run, USD", priced, f"avg({names.RUN_COST})", names.SERVICE, names.RUN_NAME)
    in_session = _spans(names.MODEL_CALL, Test(names.SESSION, "exists"))
    yield _table("Costliest sessions, USD", in_session, cost, names.SERVICE, names.SESSION)


def _recovery() -> Iterator[_Panel]:
    def stage(name: str) -> Filter:
        return _spans(names.HEAL, Test(NAME, "=", name))

    yield _Panel("Open incidents", [metric("A", own_telemetry.OPEN_INCIDENTS)])
    yield _Panel("Cures in force", [metric("A", own_telemetry.CURES_IN_FORCE)])
    yield _bars("Faults detected", stage("reknit.detect"), SPANS, names.PATIENT, names.FAILURE)
    yield _bars("Cures applied", stage(names.HEAL_SPAN), SPANS, names.PATIENT, names.CURE)
    yield _table("Verdicts", stage("reknit.verify"), SPANS, names.PATIENT, names.FAILURE, names.CURE, names.VERDICT)
    yield _bars("Pages", stage("reknit.page"), SPANS, names.PATIENT, names.FAILURE)
    for side, key in (("Treated", names.TREATED), ("Held-out", names.HOLDOUT)):
        on_side = compiled(Test(key, "exists"))
        yield _Panel(f"{side} runs that failed", share(run_failures.MEASURE, on_side, by=[names.SERVICE]), "percent")


def _integrity(settings: SigNoz) -> Iterator[_Panel]:
    def of_model_calls(title: str, bad: Predicate) -> _Panel:
        answered = live(Test(names.KIND, "=", names.MODEL_CALL), Test(ERROR, "=", False))
        measure = replace(run_failures.MEASURE, event=answered, always_bad=bad)
        return _Panel(title, share(measure, by=[names.REQUEST_MODEL]), "percent")

    yield _chart("Spans", compiled(Test(names.KIND, "exists")), COUNT, names.SERVICE)
    of_runs = compiled(Test(names.RUN_ID, "exists"), "logs")
    yield _Panel("Log records of runs", [query("A", of_runs, COUNT, signal="logs", by=[names.SERVICE])])
    yield _Panel("Guards sending metrics", [metric("A", GUARD_METRIC, [names.SERVICE])])
    yield _Panel("Guards pulling leases", [metric("A", own_telemetry.AGENTS)])
    yield _chart("The supervisor's heartbeats", heartbeats(settings), COUNT)
    yield _Panel("How far the supervisor is behind", [metric("A", own_telemetry.BEHIND)], "s")
    yield _Panel(
        "Runs that SigNoz shows, of those begun", [metric("A", own_telemetry.RUNS_VISIBLE, [names.PATIENT])], "percent"
    )
    yield of_model_calls("Model calls with no price", Not(Test(names.COST, "exists")))
    yield of_model_calls("Model calls whose tokens were estimated", Test(names.ESTIMATED, "=", True))


def _steps() -> Iterator[_Panel]:
    yield _chart("Tool time, 95th percentile", _spans(names.TOOL_CALL), _P95, names.TOOL, unit="ns")
    yield _chart("Model time, 95th percentile", _spans(names.MODEL_CALL), _P95, names.MODEL, unit="ns")
    steps = replace(
        run_failures.MEASURE, event=live(Test(names.KIND, "=", names.STEP), Not(Test(names.BLAMELESS, "exists")))
    )
    yield _Panel("Agents and graph nodes that failed", share(steps, by=[names.SERVICE, NAME]), "percent")
    yield _bars("Repeated calls", compiled(live(Test(ATTEMPT, ">", 1))), SPANS, NAME)
    diverted = _spans(names.TOOL_CALL, Test(names.SHORT_CIRCUIT, "exists"))
    yield _bars("Calls that met an open circuit", diverted, SPANS, names.TOOL, names.SHORT_CIRCUIT)
    failed = compiled(live(Test(names.KIND, "exists"), Test(names.ERROR_TYPE, "exists")))
    yield _table("Commonest errors", failed, SPANS, names.SERVICE, NAME, names.ERROR_TYPE)


def _measured(scoped: Scoped) -> _Panel:
    measure = scoped.measure
    title = f"{measure.failure} by {measure.target_kind}: {in_words(measure)}"
    queries = share(measure, scoped.where, by=[names.SERVICE, *filter(None, [measure.target_key])])
    return _Panel(f"{title}, in {scoped.service}" if scoped.service else title, queries, "percent")


def _spans(kind: str, *conditions: Predicate) -> Filter:
    return both(compiled(live(Test(names.KIND, "=", kind), *conditions)))


def _chart(title: str, where: Filter, aggregation: str, *by: str, unit: str = "") -> _Panel:
    return _Panel(title, [query("A", where, aggregation, by=by)], unit)


def _bars(title: str, where: Filter, aggregation: str, *by: str) -> _Panel:
    return replace(_chart(title, where, aggregation, *by), plugin="BarChartPanel")


def _table(title: str, where: Filter, aggregation: str, *by: str) -> _Panel:
    largest = query("A", where, aggregation, by=by, order=order(aggregation, direction="desc"), limit=_TABLE_ROWS)
    return _Panel(title, [largest], plugin="TablePanel")


def _dashboard(title: str, panels: list[_Panel], settings: SigNoz, owner: str) -> Json:
    placed = {f"panel-{number + 1:02}": panel for number, panel in enumerate(panels)}
    items = [
        {
            "x": number % _COLUMNS * _WIDTH,
            "y": number // _COLUMNS * _HEIGHT,
            "width": _WIDTH,
            "height": _HEIGHT,
            "content": {"$ref": f"#/spec/panels/{key}"},
        }
        for number, key in enumerate(placed)
    ]
    return {
        "schemaVersion": "v6",
        "name": f"{settings.name}-{title.lower().replace(' ', '-')}",
        "tags": [{"key": own_telemetry.OWNER_LABEL, "value": owner}],
        "spec": {
            "display": {"name": f"{settings.name.capitalize()}: {title}"},
            "variables": [],
            "panels": {key: _panel(panel) for key, panel in placed.items()},
            "layouts": [{"kind": "Grid", "spec": {"items": items}}],
        },
    }


def _panel(panel: _Panel) -> Json:
    if len(panel.queries) == 1:
        asked = {"kind": "signoz/BuilderQuery", "spec": panel.queries[0]["spec"]}
    else:
        asked = {"kind": "signoz/CompositeQuery", "spec": {"queries": list(panel.queries)}}
    look = {"formatting": {"unit": panel.unit}} if panel.unit else {}
    return {
        "kind": "Panel",
        "spec": {
            "display": {"name": panel.title},
            "plugin": {"kind": f"signoz/{panel.plugin}", "spec": look},
            "queries": [
                {"kind": "scalar" if panel.plugin == "TablePanel" else "time_series", "spec": {"plugin": asked}}
            ],
        },
    }
