"""An incident as a document for people."""

import re
from collections.abc import Callable

from reknit.common.figures import dollars, elapsed, number, percent
from reknit.common.time import format_duration, rfc3339
from reknit.presentation.change_wording import describe_change
from reknit.presentation.trial_findings import findings
from reknit.store.incidents import AppliedCure, Incident, Side

_MARKUP = re.compile(r"([\\`*\[\]<>|&~#$]|(?<!\w)_|_(?!\w)|:(?=//))")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")


def markdown(incident: Incident) -> str:
    """An incident's report, in Markdown."""
    target = f" on {incident.target}" if incident.target else ""
    unmeasured = not incident.in_force and incident.recovered_at is None
    lines = [
        f"# Incident {incident.id}: {_text(f'{incident.failure}{target} in {incident.scope}')}",
        "",
        f"**Verdict: {incident.verdict or 'none'}.** State: {incident.state}.",
    ]
    if unmeasured:
        lines += ["", "No cure is in force, and no recovery has been measured."]
    lines += [
        "",
        "## What happened",
        "",
        _text(incident.summary),
        "",
        *((_text(incident.diagnosis.text), "") if incident.diagnosis else ()),
        f"- Began about {rfc3339(incident.onset)}, "
        f"detected {format_duration(incident.opened_at - incident.onset)} later.",
        f"- Confidence that it was over its limit: {percent(incident.confidence)}.",
    ]
    if incident.symptoms:
        lines.append(f"- Symptoms: {_text(', '.join(incident.symptoms))}.")
    if incident.run_ids:
        lines.append(f"- Runs that showed it: {_text(', '.join(incident.run_ids))}.")
    if incident.trace_url:
        lines.append(f"- Reknit's own trace: <{incident.trace_url}>")
    if incident.proposal:
        lines.append(f"- Proposed, and not applied: {_text(incident.proposal.description)}.")
    if incident.refusal:
        lines.append(f"- Why nothing more was done: {_text(incident.refusal)}.")
    if incident.changes:
        lines += ["", "## Changes to the service", ""]
        lines += [f"- {rfc3339(change.at)}: {_text(describe_change(change))}" for change in incident.changes]
    for applied in incident.treatments:
        lines += ["", *_applied_cure(applied, incident.before_cure(applied))]
    lines += ["", "## Timeline", "", "| Time | Stage | By | What |", "|---|---|---|---|"]
    lines += [f"| {rfc3339(one.at)} | {one.name} | {_text(one.by)} | {_text(one.summary)} |" for one in incident.stages]
    return "\n".join(lines) + "\n"


def _applied_cure(applied: AppliedCure, before: Side) -> list[str]:
    found = applied.judgement
    ended = f"ended {rfc3339(applied.ended_at)} ({applied.ended_because})" if applied.ended_at else "in force"
    lines = [
        f"## Cure: {_text(applied.description)}",
        "",
        f"Applied by {_text(applied.by)} at {rfc3339(applied.started_at)}; {ended}.",
        "",
        f"**{found.verdict or 'No verdict yet'}.** {_text(found.reason)}",
        "",
        "| Latest figures | Counted | Bad | 95% interval | Served | Runs failed | Time | Steps | Cost a run | Score |",
        "|---|---|---|---|---|---|---|---|---|---|",
        *(
            _row(name, side)
            for name, side in (("Before", before), ("Holdout", found.holdout), ("Treated", found.treated))
            if side.units
        ),
        "",
    ]
    if found.coverage is not None:
        lines.append(f"- Coverage: {percent(found.coverage)} of runs began under the cure.")
    if found.run_ids:
        lines.append(f"- Runs that showed the fault before it: {_text(', '.join(found.run_ids))}.")
    if found.failures_avoided is not None:
        lines.append(f"- Bad {found.treated.noun} avoided, against the holdout: {number(found.failures_avoided)}.")
    if found.usd_avoided is not None:
        lines.append(f"- Spend avoided, against the holdout: {_text(dollars(found.usd_avoided))}.")
    return [*lines, *(f"- {_text(note)}" for note in findings(applied))]


def _row(name: str, side: Side) -> str:
    def shown(value: float | None, form: Callable[[float], str]) -> str:
        return "" if value is None else _text(form(value))

    cells = (
        name,
        side.counted,
        shown(side.share, percent),
        f"{shown(side.low, percent)} to {shown(side.high, percent)}",
        shown(side.served, percent),
        shown(side.failure_rate, percent),
        shown(side.seconds, elapsed),
        shown(side.steps, "{:.1f}".format),
        shown(side.cost_usd, dollars),
        shown(side.score, "{:.2f}".format),
    )
    return f"| {' | '.join(cells)} |"


def _text(text: str) -> str:
    """Names come from telemetry, and must not become links, images or table cells."""
    return _MARKUP.sub(r"\\\1", _CONTROL.sub(" ", text))
