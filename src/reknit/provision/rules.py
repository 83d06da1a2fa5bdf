"""The channel, and an alert rule for each failure mode."""

from collections import Counter
from collections.abc import Sequence
from math import ceil
from typing import Final

from reknit.config.model import Config
from reknit.config.signoz import SigNoz
from reknit.evidence.signoz.filters import Filter, Signal, both, compiled
from reknit.evidence.signoz.queries import COUNT, SHARE, Json, field, query, share
from reknit.measures.definitions import live
from reknit.measures.modes import BUILT_IN
from reknit.measures.modes.telemetry_silence import RUNS_REPORTED
from reknit.measures.own_telemetry import FAILURE_LABEL, HEARTBEAT, OWNER_LABEL, SUPERVISOR_NAME, slug
from reknit.measures.predicates import NAME, Test, all_of
from reknit.protocol import names
from reknit.provision.scopes import Scoped, rules_of, scoped_measures, where_is

WEBHOOK_PATH: Final = "/webhooks/signoz"
NAME_LABEL: Final = "managed_as"  # the rule's own name: a copy keeps the labels, but under another name
FEWEST: Final = 10  # events in a minute; SigNoz judges each step alone, and one failed call is no failure mode

_QUIET_MINUTES: Final = 3
_TARGETS: Final = Counter(measure.failure for measure in BUILT_IN)
_RUNS: Final = compiled(live(Test(names.KIND, "=", names.RUN)))


def channel(settings: SigNoz, supervisor_url: str, token: str) -> Json:
    """The channel by which SigNoz sends alerts to the supervisor."""
    hook = {
        "url": supervisor_url + WEBHOOK_PATH,
        "send_resolved": True,
        "http_config": {"authorization": {"type": "Bearer", "credentials": token}},
    }
    return {"name": settings.name, "webhook_configs": [hook]}


def heartbeats(settings: SigNoz) -> Filter:
    """A filter for this supervisor's heartbeat spans."""
    return compiled(all_of(Test(NAME, "=", HEARTBEAT), Test(SUPERVISOR_NAME, "=", settings.name)))


def rules(config: Config, settings: SigNoz, owner: str) -> list[Json]:
    """The alert rules. `owner` labels them, so that one way of provisioning never changes what another made."""
    made = [_share_rule(scoped, settings, owner) for scoped in scoped_measures(config)]
    for service in (None, *config.services):
        service_rules = config.rules() if service is None else rules_of(config, service)
        if failure := service_rules.silence:
            made.append(
                _absence_rule(
                    _title(settings, RUNS_REPORTED.failure, service and slug(service)),
                    both(_RUNS, service is None or where_is(config, service)),
                    ceil(failure.after / 60) if failure.after else _QUIET_MINUTES,
                    {OWNER_LABEL: owner, FAILURE_LABEL: RUNS_REPORTED.failure},
                    "No run has been reported lately.",
                    [settings.name],
                )
            )
    # A supervisor that is down cannot pass this one on, so it goes straight to people where it can.
    summary = "Reknit's supervisor has sent no heartbeat lately, so nothing is being detected or cured."
    title = _title(settings, "supervisor_quiet")
    channels = settings.people or [settings.name]
    return [*made, _absence_rule(title, heartbeats(settings), _QUIET_MINUTES, {OWNER_LABEL: owner}, summary, channels)]


def _share_rule(scoped: Scoped, settings: SigNoz, owner: str) -> Json:
    measure = scoped.measure
    failure = slug(scoped.measure.failure)
    by = [names.SERVICE, names.ENVIRONMENT, *filter(None, [measure.target_key])]
    percent = round(100 * measure.limit, 6)
    queries = share(measure, scoped.where, fewest=FEWEST, by=by, stepInterval=60)
    target = measure.target_kind if _TARGETS[measure.failure] > 1 else None
    return _rule(
        _title(settings, failure, target, scoped.service and f"for_{slug(scoped.service)}"),
        measure.signal,
        _condition(queries, SHARE, "above", percent, [settings.name]),
        {OWNER_LABEL: owner, FAILURE_LABEL: failure},
        # Labels and annotations are templates, so they hold none of the user's own text.
        f"{failure}: {{{{$value}}}}% of a minute's events were bad, against a limit of {percent:g}%.",
        [field(key, measure.signal)["name"] for key in dict.fromkeys(by)],
    )


def _absence_rule(
    title: str, where: Filter, minutes: int, labels: dict[str, str], summary: str, channels: Sequence[str]
) -> Json:
    # A count has no value when nothing matches, so the threshold never fires; it is there to name the channels.
    condition = _condition([query("A", where, COUNT, stepInterval=60)], "A", "below", 1, channels)
    return _rule(title, "traces", condition | {"alertOnAbsent": True, "absentFor": minutes}, labels, summary, [])


def _condition(queries: list[Json], selected: str, op: str, target: float, channels: Sequence[str]) -> Json:
    threshold = {"name": "critical", "op": op, "target": target, "matchType": "at_least_once", "channels": [*channels]}
    return {
        "compositeQuery": {"queryType": "builder", "panelType": "graph", "queries": queries},
        "selectedQueryName": selected,
        "thresholds": {"kind": "basic", "spec": [threshold]},
    }


def _rule(title: str, signal: Signal, condition: Json, labels: dict[str, str], summary: str, by: list[str]) -> Json:
    renotify = {"enabled": True, "interval": "30m", "alertStates": ["firing", "nodata"]}
    return {
        "schemaVersion": "v2alpha1",
        "version": "v5",
        "alert": title,
        "alertType": f"{signal.upper()}_BASED_ALERT",
        "ruleType": "threshold_rule",
        "condition": condition,
        "evaluation": {"kind": "rolling", "spec": {"evalWindow": "5m", "frequency": "1m"}},
        "notificationSettings": {"usePolicy": False, "renotify": renotify} | ({"groupBy": by} if by else {}),
        "labels": labels | {NAME_LABEL: title},
        "annotations": {"summary": summary},
    }


def _title(settings: SigNoz, *parts: str | None) -> str:
    return "-".join(filter(None, (settings.name, *parts)))
