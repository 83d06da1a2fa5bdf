"""The benchmark's figures: which worlds count in each, and which of those Reknit got wrong.

A world counts in a verdict's figure only if a cure was applied. The worlds where none was have a figure of their own,
so that missing a fault improves nothing unseen.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from statistics import median

from testkit.worlds.effects import EFFECTS
from testkit.worlds.play import Outcome

_SAYS_UNCHECKED = re.compile(r"not (been )?checked|unchecked", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Share:
    """Of the worlds that count, those where something happened."""

    hits: tuple[Outcome, ...]
    others: tuple[Outcome, ...]
    is_good: bool  # whether a hit is what Reknit should do

    @property
    def total(self) -> int:
        """How many worlds count."""
        return len(self.hits) + len(self.others)

    @property
    def value(self) -> float:
        """The share. With no world it raises, so that no target is met by default."""
        return len(self.hits) / self.total

    @property
    def wrong_seeds(self) -> list[int]:
        """The worlds in which Reknit did the wrong thing."""
        return [outcome.choices.seed for outcome in (self.others if self.is_good else self.hits)]

    def __str__(self) -> str:
        return f"{self.value:.1%} ({len(self.hits):,} of {self.total:,})" if self.total else "no such world"


@dataclass(frozen=True, slots=True)
class Median:
    """The median over the worlds that count. One that never got there counts as infinite."""

    values: tuple[float, ...]
    unit: str

    @property
    def value(self) -> float:
        """The median. With no world it raises."""
        return median(self.values)

    def __str__(self) -> str:
        if not self.values:
            return "no such world"
        shown = "never" if self.value == inf else f"{self.value:,.1f} {self.unit}"
        return f"{shown} (of {len(self.values):,})"


def _share(outcomes: Iterable[Outcome], happened: Callable[[Outcome], object], *, is_good: bool) -> Share:
    outcomes = list(outcomes)
    hits = tuple(one for one in outcomes if happened(one))
    return Share(hits, tuple(one for one in outcomes if not happened(one)), is_good)


def _median(values: Iterable[float | None], unit: str) -> Median:
    return Median(tuple(inf if value is None else value for value in values), unit)


def _is_healed(outcome: Outcome) -> bool:
    return outcome.healed


def _is_called_bad(outcome: Outcome) -> bool:
    return "harmful" in outcome.verdicts or "failed" in outcome.verdicts


def _can_be_seen(outcome: Outcome) -> bool:
    return not (outcome.choices.effect.needs_scores and outcome.choices.scores == "none")


def _of_kind(outcomes: Iterable[Outcome], *kinds: str) -> list[Outcome]:
    return [one for one in outcomes if one.truth and one.truth.kind in kinds]


class Table:
    """The figures for some played worlds.

    The targets count lasting faults alone. A fault that passes would take a harmful cure back by itself, cut short
    the trial of a good one, and leave too little time for many a false `healed`; those worlds have their own rows.
    """

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        faulty = [one for one in outcomes if not one.false_alarm]
        cured = [one for one in faulty if one.truth]
        lasting = [one for one in cured if one.choices.fault_runs is None and _can_be_seen(one)]
        passing = [one for one in cured if one.choices.fault_runs is not None and _can_be_seen(one)]
        useless = _of_kind(lasting, "nothing", "worse")
        harmful = _of_kind(lasting, "worse")
        # Under a second fault users are not at their healthy level, so a good cure need not be `healed`.
        working = [one for one in _of_kind(lasting, "works") if not one.had_second_fault]
        disturbed = [one for one in _of_kind(lasting, "works") if one.had_second_fault]
        unseen = [one for one in cured if not _can_be_seen(one)]

        self.false_healed = _share(useless, _is_healed, is_good=False)
        self.false_healed_by_effect = {
            name: _share((one for one in useless if one.choices.effect_name == name), _is_healed, is_good=False)
            for name in EFFECTS
            if name != "works"
        }
        self.taken_back = _share(harmful, lambda one: one.taken_back, is_good=True)
        halving = [one for one in harmful if one.truth and one.truth.halves_service]
        self.runs_to_take_back = _median((one.treated_runs if one.taken_back else None for one in halving), "runs")
        self.healed_with_scores = _share((o for o in working if o.choices.scores != "none"), _is_healed, is_good=True)
        self.healed_without_scores = _share(
            (one for one in working if one.choices.scores == "none"), _is_healed, is_good=True
        )

        timed = [one for one in faulty if _is_timed(one)]
        errors = [one for one in timed if one.choices.fault_name in ("tool errors", "model errors")]
        self.fault_to_cure = _median((one.fault_to_cure for one in timed), "s")
        self.cure_to_verdict = _median((one.cure_to_verdict for one in _of_kind(timed, "works")), "s")
        prompt = [one for one in _of_kind(timed, "works") if one.choices.scores in ("none", "every run")]
        self.prompt_cure_to_verdict = _median((one.cure_to_verdict for one in prompt), "s")
        apart = [one for one in errors if one.choices.sessions == "new" and one.choices.session_runs == 1]
        half_failing = [one for one in apart if one.choices.fault_share < 1]
        self.error_to_cure = _median((one.fault_to_cure for one in half_failing), "s")
        self.error_cure_to_verdict = _median((one.cure_to_verdict for one in _of_kind(half_failing, "works")), "s")

        self.unseen_healed = _share(unseen, _is_healed, is_good=False)
        self.says_unchecked = _share(
            self.unseen_healed.hits, lambda one: _SAYS_UNCHECKED.search(one.healed_because or ""), is_good=True
        )
        self.partial_healed = _share(_of_kind(lasting, "partial"), _is_healed, is_good=False)
        needless = [one for one in passing if one.fault_was_over or _of_kind([one], "nothing", "worse")]
        self.passing_false_healed = _share(needless, _is_healed, is_good=False)
        self.working_called_bad = _share(_of_kind([*lasting, *passing], "works"), _is_called_bad, is_good=False)
        self.disturbed_healed = _share(disturbed, _is_healed, is_good=True)
        for_good = [one for one in faulty if one.choices.fault_runs is None]
        self.uncured = _share(for_good, lambda one: one.truth is None, is_good=False)
        self.false_alarms = _share(outcomes, lambda one: one.false_alarm, is_good=False)
        self.undecided = _share(useless, lambda one: not one.settled and not one.healed, is_good=False)
        self.unclear = len(_of_kind(lasting, "unclear"))

    def rows(self) -> list[tuple[str, str, Share | Median | int]]:
        """Each figure's name, its target if it has one, and the figure."""
        by_effect = self.false_healed_by_effect.items()
        return [
            ("`healed`, where the cure did nothing or left users worse off", "under 1%", self.false_healed),
            *((f"... where it {name}", "under 3%", share) for name, share in by_effect),
            ("A harmful cure taken back", "98%", self.taken_back),
            ("... median treated runs, where it halves service", "at most 40", self.runs_to_take_back),
            ("A working cure `healed`, with scores", "95%", self.healed_with_scores),
            ("A working cure `healed`, without scores", "95%", self.healed_without_scores),
            ("Fault to cure, median at 5 runs a second", "7 s", self.fault_to_cure),
            ("... where half of calls fail, and no runs share a session", "7 s", self.error_to_cure),
            ("A working cure to its verdict, median at 5 runs a second", "12 s", self.cure_to_verdict),
            ("... where no score is late or sampled", "12 s", self.prompt_cure_to_verdict),
            ("... where half of calls fail, and no runs share a session", "12 s", self.error_cure_to_verdict),
            ("No sign can show the harm: `healed`", "", self.unseen_healed),
            ("... and the verdict says that answers were not checked", "100%", self.says_unchecked),
            ("`healed`, where the cure helped but left service far from healthy", "", self.partial_healed),
            ("`healed`, where the fault passed and the cure was no help", "", self.passing_false_healed),
            ("A working cure called `harmful` or `failed`", "", self.working_called_bad),
            ("A working cure `healed` in spite of a second fault", "", self.disturbed_healed),
            ("A useless or harmful cure still on trial at the horizon", "", self.undecided),
            ("A lasting fault that got no cure", "", self.uncured),
            ("An incident before the fault", "", self.false_alarms),
            ("Cures too near a boundary to count", "", self.unclear),
        ]


def _is_timed(outcome: Outcome) -> bool:
    """Short runs at five a second, a lasting fault that shows in runs, and no event."""
    choices = outcome.choices
    is_plain = choices.fault_runs is None and choices.event == "none" and choices.fault.strikes != "process"
    return choices.rate == 5 and not choices.long_runs and is_plain
