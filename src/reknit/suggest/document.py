"""Suggestions as a commented reknit.yaml."""

from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap
from typing import Final

from reknit.backtest.report import WouldBeIncident
from reknit.common.figures import counted, dollars, number, percent
from reknit.common.time import rfc3339
from reknit.measures.modes import MODES, context_overload, cost_spike
from reknit.suggest.code import CODING_AGENTS
from reknit.suggest.cures import names_a_release
from reknit.suggest.limits import ENOUGH, SuggestedLimit
from reknit.suggest.profile import UNNAMED
from reknit.suggest.suggestion import CalledName, ServiceSuggestion
from reknit.suggest.text import figure, fits_as_key, printable, scalar

_MOST_SERVICES: Final = 50
_MOST_LISTED: Final = 25  # models, tools and the like, of one service
_WIDTH: Final = 108
_THRESHOLDS: Final = {
    cost_spike.MODE.name: ("over_usd", "A run's cost"),
    context_overload.MODE.name: ("over_tokens", "A run's largest prompt"),
}
_BUDGETS: Final = {
    "budget.usd": "A run's cost",
    "budget.steps": "A run's model calls and tool calls",
    "budget.tokens": "A run's tokens",
    "session_budget.usd": "A session's cost",
    "daily_budget.usd": "A day's cost",
}
_RESERVED: Final = "Each call first reserves its prompt and its output cap, and these budgets leave room for that."
_ASSUMED_CAP: Final = (
    " Where the telemetry has no cap, {} tokens are assumed. If the agent's max_tokens is larger, add the difference, "
    "or its calls may be refused."
)
_DATED_NAMES: Final = (
    "A cure goes by the name that the agent asks for, and a dated name may be only the provider's answer to a shorter "
    "one. Check it against the agent's code."
)


def as_yaml(services: Sequence[ServiceSuggestion]) -> str:
    """The file. As it stands it changes nothing in any agent: every cure waits for approval."""
    listed = [one for one in services if fits_as_key(one.name)][:_MOST_SERVICES]
    lines = [
        f"# Suggested by `reknit suggest`, from {counted(sum(one.runs for one in services), 'run')}.",
        "# Check it with `reknit serve --check`, and try it on the past with `reknit backtest`.",
        "",
        "policy:",
        "  mode: dry-run  # each cure waits for `reknit cures approve`; with `live`, Reknit applies it",
        "",
        "# Pages go only to the log until you name a channel.",
        "# page: [{url_env: PAGE_URL}]",
        "",
    ]
    if len(services) == 1 and services[0].name.startswith(UNNAMED):
        lines += ["# The telemetry names no service, so what follows holds for every one.", *_section(services[0])]
    else:
        lines.append("services:")
        for service in listed:
            remark = "  # it gave no name; change this when it does" if service.name.startswith(UNNAMED) else ""
            lines += [f"  {scalar(service.name)}:{remark}", *_indented(_indented(_section(service))), ""]
        if len(listed) < len(services):
            lines.append(f"# Left out {counted(len(services) - len(listed), 'service')}; --json has them all.")
    return "\n".join(lines).rstrip() + "\n"


def _section(service: ServiceSuggestion) -> Iterator[str]:
    yield from _what_was_seen(service)
    if service.tools:
        yield ""
        yield "# No cure touches a protected tool. List those that must never be skipped, such as one that pays."
        yield "# protect: []"
    yield ""
    if any(not cure.can_apply for cure in service.cures):
        yield from _prose("The cures that are commented out need the guard, which the lines at the end add.")
    yield "failures:"
    yield from _indented(_failures(service))
    yield ""
    yield from _budgets(service)
    yield ""
    if service.name in CODING_AGENTS:
        yield "# To stop a session at its budget, run the agent behind the gateway:"
    else:
        yield "# In the agent's code. Budgets and stop_loops are enforced at once, even in a dry run."
    yield from (f"#   {printable(line)}" for line in service.code)


def _what_was_seen(service: ServiceSuggestion) -> Iterator[str]:
    guard = "It has the guard." if service.guarded else "It has no guard yet."
    yield f"# {counted(service.runs, 'run')}, of which {number(service.healthy_runs)} looked healthy. {guard}"
    yield from _listing("Models", map(_called, service.models))
    if not service.guarded and any(names_a_release(model.name) for model in service.models):
        yield from _prose(_DATED_NAMES)
    yield from _listing("Tools", map(_called, service.tools))
    prompts = service.prompts.items()
    yield from _listing("Prompts", (f"{scalar(name)}: {', '.join(map(scalar, each[:10]))}" for name, each in prompts))
    knobs = (f"{scalar(name)}: {value!r}" for name, value in service.knobs.items())
    yield from _listing("Knobs, to which the cure set_knob can give other values", knobs)
    yield from _listing("Incidents, whose runs no limit rests on", map(_incident, service.incidents))
    chronic = "Incidents that last throughout, so limits rest on their runs too. If one is normal, raise its `limit`"
    yield from _listing(chronic, map(_incident, service.chronic_incidents))


def _incident(incident: WouldBeIncident) -> str:
    return f"{rfc3339(incident.onset)[:19]}Z {incident.failure}: {incident.summary}"


def _called(called: CalledName) -> str:
    failed = f", {percent(called.failed / called.calls)} failed" if called.failed else ""
    return f"{scalar(called.name)} ({counted(called.calls, 'call')}{failed})"


def _failures(service: ServiceSuggestion) -> Iterator[str]:
    for name in MODES:
        lines = list(_threshold(service, *_THRESHOLDS[name])) if name in _THRESHOLDS else []
        cures = [cure for cure in service.cures if cure.failure == name]
        ready = ", ".join(cure.entry for cure in cures if cure.can_apply)
        if ready:
            lines.append(f"cures: [{ready}]")
        elif cures:
            lines.append(f"# cures: [{', '.join(cure.entry for cure in cures)}]")
        if lines:
            yield f"{name}:"
            yield from _indented(lines)


def _threshold(service: ServiceSuggestion, key: str, subject: str) -> Iterator[str]:
    if limit := service.limits.get(key):
        yield from _prose(f"{subject} {_spread(key, limit)} This would have counted {_share(limit)} as bad.")
        setting = f"{key}: {figure(limit.value)}"
        yield setting if key in service.fixed else f"# {setting}  # left out, it is learned for each kind of run"


def _budgets(service: ServiceSuggestion) -> Iterator[str]:
    budgets = [(key, subject, service.limits[key]) for key, subject in _BUDGETS.items() if key in service.limits]
    if not budgets:
        yield "# No run looked healthy, so no budget is suggested."
        return
    rough = f", rough since they rest on under {ENOUGH} healthy runs" if service.healthy_runs < ENOUGH else ""
    yield f"# Budgets{rough}:"
    for key, subject, limit in budgets:
        yield f"#   {subject} {_spread(key, limit)}"
        yield f"#     A budget of {_amount(key, limit.value)} would have stopped {_share(limit)}."
    if limit_of_cure := service.limits.get("max_usd"):
        yield f"#   limit_runs, at {dollars(limit_of_cure.value)}, would have stopped {_share(limit_of_cure)}."
    if "budget.usd" not in service.limits and service.models:
        yield "#   A run has no budget in dollars, since the cost of too many is unknown or nothing."
    if "daily_budget.usd" in service.limits:
        yield "# A day's budget stops the whole service. Set it only if this telemetry is all of its traffic."
    if any(limit.reserved for _, _, limit in budgets):
        cap = _ASSUMED_CAP.format(number(service.assumed_cap)) if service.assumed_cap else ""
        yield from _prose(_RESERVED + cap)


def _spread(key: str, limit: SuggestedLimit) -> str:
    top = "99% are within" if limit.healthy >= ENOUGH else "the most is"
    return f"when healthy: the median is {_amount(key, limit.median)}, and {top} {_amount(key, limit.p99)}."


def _share(limit: SuggestedLimit) -> str:
    unknown = f"; {number(limit.unknown)} more are unknown" if limit.unknown else ""
    return f"{percent(limit.share)} of past {limit.unit}s ({number(limit.over)} of {number(limit.of)}{unknown})"


def _amount(key: str, value: float) -> str:
    return dollars(value) if key.endswith("usd") else number(value)


def _listing(title: str, items: Iterable[str]) -> Iterator[str]:
    lines = list(items)
    if lines:
        yield f"# {title}:"
        yield from (f"#   {printable(line)}" for line in lines[:_MOST_LISTED])
    if len(lines) > _MOST_LISTED:
        yield f"#   and {number(len(lines) - _MOST_LISTED)} more"


def _prose(text: str) -> Iterator[str]:
    return (f"# {line}" for line in wrap(text, _WIDTH))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" if line else "" for line in lines)
