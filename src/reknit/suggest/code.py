"""The lines of code that would let Reknit do more for a service."""

from collections.abc import Iterator, Mapping
from typing import Final

from reknit.formats.prices import listed_price
from reknit.suggest.limits import SuggestedLimit
from reknit.suggest.profile import UNNAMED, ServiceProfile
from reknit.suggest.text import figure, quoted

# These are not Python, so the gateway is their guard. By the name that their logs are read under: the command.
CODING_AGENTS: Final = {"claude-code": "claude", "codex": "codex", "gemini-cli": "gemini"}
_MOST_PRICES: Final = 5


def suggested_code(profile: ServiceProfile, limits: Mapping[str, SuggestedLimit]) -> list[str]:
    """Python for the agent, or for a coding agent the command that guards it."""
    if command := CODING_AGENTS.get(profile.name):
        # The command's budget covers its subagents, each of which is a run of the same session.
        limit = limits.get("session_budget.usd" if profile.has_long_sessions else "budget.usd")
        budget = f" --budget-usd {figure(limit.value)}" if limit else ""
        return [f"reknit exec --service {profile.name}{budget} -- {command}"]
    return [*_init(profile, limits), *_more(profile)]


def _init(profile: ServiceProfile, limits: Mapping[str, SuggestedLimit]) -> Iterator[str]:
    yield "reknit.init("
    yield f"    service={quoted('my-agent' if profile.name.startswith(UNNAMED) else profile.name)},"
    for budget in ("budget", "session_budget", "daily_budget"):
        parts = [(key.partition(".")[2], one) for key, one in limits.items() if key.startswith(f"{budget}.")]
        if parts:
            yield f"    {budget}=reknit.Budget({', '.join(f'{name}={figure(one.value)}' for name, one in parts)}),"
    if profile.tools:
        yield "    stop_loops=True,"
    unlisted = [model for model, use in profile.models.items() if listed_price(model, use.provider) is None]
    if unlisted := [model for model in unlisted if model != "unknown"][:_MOST_PRICES]:
        prices = ", ".join(f"{quoted(model)}: reknit.Price(input=..., output=...)" for model in unlisted)
        yield f"    prices={{{prices}}},  # dollars for a million tokens, since none is listed"
    yield ")"


def _more(profile: ServiceProfile) -> Iterator[str]:
    if not profile.marks_tools:
        yield "@reknit.tool(fallback=...)  # on each tool; when break_circuit stops the tool, its fallback runs"
    if not profile.inventory.names("prompt"):
        yield 'reknit.prompt("system", {"v1": OLD, "v2": NEW}, current="v2")  # allows roll_back_prompt'
    if not profile.inventory.names("knob"):
        yield 'reknit.knob("max_docs", 15)  # allows set_knob'
    if not profile.has_scores:
        yield 'reknit.score(run.id, "thumbs", 1)  # shows quality_drop, and lets a verdict vouch for quality'
