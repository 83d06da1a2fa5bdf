"""Which part of a prompt, a cost or a wait has grown."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Final, Literal

from reknit.common.figures import dollars, elapsed, number, percent
from reknit.evidence.attributes import count
from reknit.protocol import names
from reknit.supervisor.detection.profile import CallUsage, RunProfile
from reknit.supervisor.detection.runs import ObservedRun

Runs = Sequence[ObservedRun]
Total = Literal["calls", "usd", "items"]

_HISTORY: Final = "the conversation's messages"
_PARTS: Final = ("the system prompt", "the tools' definitions", _HISTORY, "tools' results")
_GREW: Final = 1.5  # times


def of_prompts(bad: Runs, good: Runs) -> str:
    """How the runs' largest prompts grew, and which part did."""
    now, was = ([run.profile.largest_prompt for run in side if run.profile.largest_prompt] for side in (bad, good))
    if not now:
        return ""
    if not was or fmean(now) <= fmean(was):
        return f"Prompts hold {_round(fmean(now))} tokens{_largest_part(bad, ())}"
    return f"Prompts grew from {_round(fmean(was))} to {_round(fmean(now))} tokens{_largest_part(bad, good)}"


def of_cost(bad: Runs, good: Runs) -> str:
    """How the runs' cost grew, which model's calls account for it, and why."""
    now, was = ([run.cost for run in side if run.cost is not None] for side in (bad, good))
    if not now:
        return ""
    told = f"Runs cost {dollars(fmean(now))}"
    if was:
        told += f", up from {dollars(fmean(was))}"
    model, share = _largest_rise(per_run(bad, names.MODEL_CALL, "usd"), per_run(good, names.MODEL_CALL, "usd"))
    if not model:
        return told
    why = _why_dearer(model, bad, good) if was else ""
    return f"{told}, and {_part(share)} of {'the rise' if was else 'that'} is calls of {model}{why}"


def of_time(bad: Runs, good: Runs, kind: str, target: str) -> str:
    """How a target's calls slowed, and whether their prompts or their answers grew."""
    now = seconds_a_call(bad, kind, target)
    was = seconds_a_call(good, kind, target)
    if now is None or 2 * sum(bool(run.counted_open) and run.closing is None for run in bad) > len(bad):
        usual = "" if was is None else f", where they took {elapsed(was)}"
        return f"Calls of {target} have not ended{usual}"
    told = f"{target} takes {elapsed(now)} a call"
    if was is None:
        return told
    told += f", up from {elapsed(was)}"
    if kind == names.TOOL_CALL:
        return told
    has_tokens = all(any(usage.input_tokens for usage in _usages(side, kind, target)) for side in (bad, good))
    grew = tokens_grew(target, bad, good)
    return told + (grew or (", though its prompts and answers have not grown much" if has_tokens else ""))


def per_run(runs: Runs, kind: str, total: Total) -> dict[str, float]:
    """The mean of a run's total, for each model or each tool."""
    found = defaultdict[str, float](float)
    for run in runs:
        for usage in run.profile.of_kind(kind):
            found[usage.setup.sent_to or usage.setup.target] += getattr(usage, total) / len(runs)
    return found


def seconds_a_call(runs: Runs, kind: str, target: str) -> float | None:
    """How long a target's calls took in the middle one of these runs."""
    seconds = [usage.seconds / usage.calls for usage in _usages(runs, kind, target)]
    return median(seconds) if seconds else None


def _usages(runs: Runs, kind: str, target: str) -> list[CallUsage]:
    usages = (usage for run in runs for usage in run.profile.of_kind(kind))
    return [usage for usage in usages if target in (usage.setup.target, usage.setup.sent_to)]


def _why_dearer(model: str, bad: Runs, good: Runs) -> str:
    now, was = (_usages(side, names.MODEL_CALL, model) for side in (bad, good))
    if not was:
        return ", which the good runs do not make"
    calls_now = sum(usage.calls for usage in now) / len(bad)
    calls_was = sum(usage.calls for usage in was) / len(good)
    if calls_now >= _GREW * calls_was:
        return f": {calls_now:.1f} a run, up from {calls_was:.1f}"
    cached_now, cached_was = (
        sum(usage.cached_tokens for usage in side) / max(1, sum(usage.input_tokens for usage in side))
        for side in (now, was)
    )
    if grew := tokens_grew(model, bad, good):
        return grew
    if cached_was > 0.3 and cached_now < cached_was / 2:
        return f": {percent(cached_now)} of its prompts' tokens are cached, down from {percent(cached_was)}"
    return ""


def tokens_grew(model: str, bad: Runs, good: Runs) -> str:
    """A clause on how a model's prompts or answers grew, if they did."""
    sides = [_usages(side, names.MODEL_CALL, model) for side in (bad, good)]
    if not all(sides):
        return ""
    prompt_now, prompt_was = (sum(one.input_tokens for one in side) / sum(one.calls for one in side) for side in sides)
    answer_now, answer_was = (sum(one.output_tokens for one in side) / sum(one.calls for one in side) for side in sides)
    prompts = prompt_now / prompt_was if prompt_was else 0.0
    answers = answer_now / answer_was if answer_was else 0.0
    if max(prompts, answers) < _GREW:
        return ""
    if answers > prompts:
        return f": its answers grew from {_round(answer_was)} to {_round(answer_now)} tokens"
    return f": its prompts grew from {_round(prompt_was)} to {_round(prompt_now)} tokens{_largest_part(bad, good)}"


def _largest_part(bad: Runs, good: Runs) -> str:
    part, share = _largest_rise(_mean_parts(bad), _mean_parts(good))
    if not part:
        return ""
    # An application that pastes results into a message hides which tool they came from.
    source = _longer_results(bad, good) if part in (_HISTORY, _PARTS[0]) else ""
    return f", and {_part(share)} of that is {part}{source}"


def _longer_results(bad: Runs, good: Runs) -> str:
    now, was = (_items_a_call(side) for side in (bad, good))
    tool, _ = _largest_rise(now, was)
    if not was.get(tool) or now[tool] < _GREW * was[tool]:
        return ""
    return f"; {tool} returns {number(now[tool])} items a call, up from {number(was[tool])}"


def _items_a_call(runs: Runs) -> dict[str, float]:
    calls = per_run(runs, names.TOOL_CALL, "calls")
    return {tool: items / calls[tool] for tool, items in per_run(runs, names.TOOL_CALL, "items").items()}


def _mean_parts(runs: Runs) -> dict[str, float]:
    profiles = [run.profile for run in runs if any(run.profile.prompt_parts)]
    found = defaultdict[str, float](float)
    for profile in profiles:
        for part, tokens in _parts(profile).items():
            found[part] += tokens / len(profiles)
    return found


def _parts(profile: RunProfile) -> dict[str, int]:
    parts = dict(zip(_PARTS, profile.prompt_parts, strict=True))
    for entry in profile.results_by_tool.split(","):
        tool, _, tokens = entry.rpartition("=")
        if tool and tool != "other":
            parts[f"the results of {tool}"] = count(tokens)
            parts[_PARTS[-1]] -= count(tokens)
    return parts


def _largest_rise(now: Mapping[str, float], was: Mapping[str, float]) -> tuple[str, float]:
    """What rose most, and its share of all that rose."""
    rises = {name: value - was.get(name, 0.0) for name, value in now.items() if value > was.get(name, 0.0)}
    name = max(rises, key=rises.__getitem__, default="")
    return name, (rises[name] / sum(rises.values()) if rises else 0.0)


def _part(share: float) -> str:
    return "all" if share >= 0.995 else percent(share)


def _round(tokens: float) -> str:
    return number(round(tokens, -2 if tokens >= 1000 else 0))
