"""How one group of runs behaves unlike another: tools no longer called, far more steps, far shorter answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import sqrt
from statistics import fmean, median
from typing import Final, NamedTuple

from reknit.common.figures import number, percent
from reknit.protocol import names, signs
from reknit.supervisor.detection.runs import ObservedRun

_USUAL: Final = 0.3  # of runs, for a tool to be one that they call
_GONE: Final = 0.1  # of its earlier share
_FAR: Final = 2.0  # times
_MORE_STEPS: Final = 2.0
_FEWER_TOKENS: Final = 10.0
_DEVIATIONS: Final = 3.9  # one chance in 20,000


class Behaviour(NamedTuple):
    """What one run did."""

    tools: frozenset[str]
    steps: int
    answer_tokens: int | None

    @classmethod
    def of(cls, run: ObservedRun) -> "Behaviour":
        """A finished run's behaviour."""
        tools = (usage.setup.target for usage in run.profile.of_kind(names.TOOL_CALL))
        called = frozenset(tool for tool in tools if not tool.startswith(signs.MCP_PREFIX))
        return cls(called, run.steps, run.profile.answer_tokens)


def differences(before: Sequence[Behaviour], after: Sequence[Behaviour]) -> Iterator[str]:
    """Each difference that is large, and beyond chance, as a clause."""
    if not before or not after:
        return
    if lost := tools_no_longer_called(before, after):
        yield lost
    steps_before = [run.steps for run in before]
    steps_after = [run.steps for run in after]
    was = fmean(steps_before)
    now = fmean(steps_after)
    if now >= max(_FAR * was, was + _MORE_STEPS) and _rank_excess(steps_after, steps_before) >= _DEVIATIONS:
        yield f"runs take {now:.1f} steps, up from {was:.1f}"
    tokens_before, tokens_after = ([run.answer_tokens for run in side if run.answer_tokens] for side in (before, after))
    if tokens_before and tokens_after and _rank_excess(tokens_before, tokens_after) >= _DEVIATIONS:
        was = median(tokens_before)
        now = median(tokens_after)
        if now <= min(was / _FAR, was - _FEWER_TOKENS):
            yield f"answers are {number(now)} tokens long, down from {number(was)}"


def tools_no_longer_called(before: Sequence[Behaviour], after: Sequence[Behaviour]) -> str:
    """A clause on the tools that runs used to call and now hardly do, if there are any."""
    called_after = Counter(tool for run in after for tool in run.tools)
    called_before = Counter(tool for run in before for tool in run.tools)
    lost = []
    for tool, runs in sorted(called_before.items(), key=lambda item: (-item[1], item[0])) if after else ():
        was = runs / len(before)
        now = called_after[tool] / len(after)
        sides = ([tool in run.tools for run in side] for side in (before, after))
        if was >= _USUAL and now <= _GONE * was and _rank_excess(*sides) >= _DEVIATIONS:
            lost.append((tool, was, now))
    if not lost:
        return ""
    _, was, now = lost[0]
    tools = " and ".join(tool for tool, *_ in lost[:2])
    called = f"{'are' if lost[1:] else 'is'} {'hardly' if now else 'no longer'} called"
    return f"{tools} {called} ({percent(now)} of runs, from {percent(was)})"


def _rank_excess(larger: Sequence[float], smaller: Sequence[float]) -> float:
    """By how many standard deviations the first group's values outrank the second's: the Mann-Whitney test."""
    counts = Counter([*larger, *smaller])
    total = len(larger) + len(smaller)
    ranks = {}
    below = 0
    for value in sorted(counts):
        ranks[value] = below + (counts[value] + 1) / 2
        below += counts[value]
    ties = sum(count**3 - count for count in counts.values()) / (total * (total - 1))
    variance = len(larger) * len(smaller) * (total + 1 - ties) / 12
    excess = sum(ranks[value] for value in larger) - len(larger) * (total + 1) / 2
    return excess / sqrt(variance) if variance > 0 else 0.0
