"""Try candidate changes, one step at a time from the last, until one is shown to fix the run.

Past the faulty step the damage is already in the state, so trials there fail at once, and are short.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Final

from reknit.common.figures import percent
from reknit.measures.stats import wilson
from reknit.rewind.errors import RewindError, not_found
from reknit.rewind.fork.changes import fitted_state, keys_at
from reknit.rewind.fork.effects import UNGUARDED_WRITES_NOTE
from reknit.rewind.fork.replay import Replayer
from reknit.rewind.history.routes import lost_route_notes
from reknit.rewind.history.usage import sum_usages
from reknit.rewind.history.visits import Visit
from reknit.rewind.records import Change, NodeUsage, Search, Trials, TrialsFinding
from reknit.rewind.requests import SearchSpec
from reknit.rewind.search import significance

_MOST_ROUNDS: Final = 4  # of the trials asked for, while luck could still explain a change's passes
_MOST_OUTPUT: Final = 4000


class _CapReached(Exception):
    pass


@dataclass(slots=True, eq=False)
class _Arm:
    visit: Visit
    change: Change
    whole: bool = False
    passed: int = 0
    stopped: int = 0
    idle: bool = False
    helps: bool = False
    chance: float | None = None
    output: str = ""
    usages: list[NodeUsage] = field(default_factory=list)

    @property
    def trials(self) -> int:
        return len(self.usages)

    @property
    def dropped(self) -> bool:
        return self.idle or significance.is_futile(self.passed, self.trials)

    @property
    def fixes(self) -> bool:
        return self.helps and self.passed == self.trials >= significance.MIN_FIX_TRIALS

    def weigh(self, control: "_Arm") -> None:
        # A control that was stopped says nothing of how often it fails.
        self.chance = significance.p_value(self.passed, self.trials, control.passed, control.trials - control.stopped)
        self.helps = self.chance <= significance.MAX_P_VALUE and self.passed >= significance.MIN_PASS_RATE * self.trials

    def _finding(self) -> TrialsFinding:
        if self.helps:
            return "fix" if self.fixes else "helps"
        if self.idle:
            return "no_effect"
        if self.change == Change():
            return "control"
        if self.stopped == self.trials:
            return "stopped"
        return "unproven" if self.passed and not self.dropped else "fails"

    def record(self) -> Trials:
        total = sum_usages(self.usages)
        count = max(self.trials, 1)

        return Trials(
            before=self.visit.id,
            change=self.change,
            label=str(self.change),
            passed=self.passed,
            trials=self.trials,
            stopped=self.stopped,
            finding=self._finding(),
            chance=self.chance,
            usage=NodeUsage(
                model_calls=round((total.model_calls or 0) / count),
                input_tokens=round((total.input_tokens or 0) / count),
                output_tokens=round((total.output_tokens or 0) / count),
                cost_usd=total.cost_usd and total.cost_usd / count,
                seconds=total.seconds and total.seconds / count,
            ),
            output=self.output[-_MOST_OUTPUT:],
        )


class Searcher:
    """One search for the change that fixes a run."""

    def __init__(self, replayer: Replayer, request: SearchSpec) -> None:
        self._replayer = replayer
        self._request = request
        self._arms = list[_Arm]()
        self._spent: list[NodeUsage] = []
        self._notes: dict[str, None] = {}
        self._visits = [visit for visit in replayer.turn.visits if visit.status != "pending"]
        if not self._visits:
            raise RewindError("The run holds no step to fork before.")
        nodes = {replayer.history.find(name)[1].node for name in request.nodes}
        self._steps = [
            visit
            for visit in self._visits
            if not visit.inner and (not nodes or any(one.node in nodes for one in visit.lineage()))
        ]
        for change in request.candidates:
            for key in change.state:
                visit = next((one for one in self._steps if key in keys_at(one)), None)
                if visit is None:
                    raise not_found(
                        "state key", key, "The steps have", (k for one in self._steps for k in keys_at(one))
                    )
                fitted_state(visit, {key: change.state[key]})

    def run(self) -> Search:
        """Reproduce the failure, try the candidates, and report."""
        replay = _Arm(self._visits[0], Change(), whole=True)
        control = None
        trials = self._request.trials
        original = self._replayer.original_verdict(self._visits[0])
        if original.passed is not False:
            why = "passes the gate" if original.passed else "has no verdict"
            raise RewindError(f"The run {why}, so there is no failure to search for. {original.output[-500:]}".strip())
        try:
            self._fill(replay, trials)
            if replay.passed == trials:  # a failure that comes half the time deserves a second look
                self._fill(replay, 2 * trials)
            if replay.passed + replay.stopped < replay.trials:
                for visit in reversed(self._steps):
                    control = _Arm(visit, Change())
                    self._try(visit, control)
                    if any(arm.helps for arm in self._arms):
                        break
            cut_short = None
        except _CapReached:
            cut_short = self._replayer.exhausted
        return self._report(replay, control, cut_short)

    def _try(self, visit: Visit, control: _Arm) -> None:
        for change in self._request.candidates:
            if not all(key in keys_at(visit) for key in change.state):
                continue
            arm = _Arm(visit, change)
            self._arms.append(arm)
            for wanted in range(self._request.trials, _MOST_ROUNDS * self._request.trials + 1, self._request.trials):
                while arm.trials < wanted and not arm.dropped:
                    self._once(arm)
                if arm.dropped:
                    break
                if control not in self._arms:
                    self._arms.append(control)
                self._fill(control, wanted)
                arm.weigh(control)
                while arm.helps and arm.passed == arm.trials < significance.MIN_FIX_TRIALS:
                    self._once(arm)
                    arm.weigh(control)
                if arm.helps or (control.passed + control.stopped == control.trials and wanted > self._request.trials):
                    break

    def _fill(self, arm: _Arm, trials: int) -> None:
        while arm.trials < trials:
            self._once(arm)

    def _once(self, arm: _Arm) -> None:
        attempt = self._replayer.attempt(arm.visit, arm.change, only_node=True, whole=arm.whole)
        self._spent.append(attempt.usage)
        if self._replayer.exhausted:
            raise _CapReached
        self._notes |= dict.fromkeys(attempt.notes)
        if arm.whole and not arm.trials:
            replayed = self._replayer.history_of(attempt).turns[-1]
            self._notes |= dict.fromkeys(lost_route_notes(self._replayer.turn, replayed, attempt.kept))
        verdict = attempt.verdict.passed
        if verdict is None and attempt.status == "finished" and not self._replayer.gate.exists:
            verdict = True  # the original raised, and this did not
        arm.usages.append(attempt.usage)
        arm.passed += verdict is True
        arm.stopped += verdict is None
        arm.output = attempt.verdict.output
        change = arm.change
        parts = bool(change.model or change.models) + len(change.prompts) + len(change.knobs)
        if arm.trials == 1 and parts and not change.state and verdict is not None:
            arm.idle = len(attempt.idle) == parts

    def _blamed_visit(self, arm: _Arm) -> Visit:
        """Putting a value right blames the step that wrote it, rather than the one that was about to read it."""
        if replace(arm.change, state={}) == Change():
            earlier = [one for one in self._visits if one.point.id < arm.visit.point.id and not one.inner]
            return next((one for one in reversed(earlier) if one.output.keys() & arm.change.state.keys()), arm.visit)
        return arm.visit

    def _report(self, replay: _Arm, control: _Arm | None, cut_short: str | None) -> Search:
        best = min((arm for arm in self._arms if arm.helps), key=_rank, default=None)
        suspect = next((arm.visit for arm in self._arms if arm.passed), None)
        failed = replay.trials - replay.passed - replay.stopped
        again = f"Unchanged, from the start, the run failed {failed} of {replay.trials} times."
        outcome: Any = "no_fix"
        if best and control:
            outcome = "fixed" if best.fixes else "improved"
            low, high = wilson(best.passed, best.trials)
            summary = (
                f"{self._blamed_visit(best).id} is to blame. With {best.change} before {best.visit.id}, "
                f"{best.passed} of {best.trials} trials passed (95% interval {percent(low)} to {percent(high)}), "
                f"against {control.passed} of {control.trials} unchanged. {again}"
            )
            if not best.fixes:
                summary += " That helps, but is not shown to be a fix, "
                summary += f"which passes all of {significance.MIN_FIX_TRIALS} trials or more."
        elif not failed and (replay.stopped or cut_short):
            outcome = "blocked"
            summary = f"The unchanged replay reached no verdict. {replay.output[-500:]}"
        elif not failed:
            outcome = "not_reproduced"
            summary = f"The failure does not reproduce: {replay.passed} of {replay.trials} unchanged replays passed."
            if not self._replayer.gate.exists:
                summary += " No gate is set, so any replay that finished counts as a pass."
        else:
            summary = f"No candidate was shown to fix it. {again}"
            if suspect:
                summary += f" The latest step from which any trial passed is {suspect.id}."
            if blocked := [arm for arm in self._arms if arm.stopped]:
                summary += f" {sum(arm.stopped for arm in blocked)} trials had no verdict. {blocked[-1].output[-500:]}"
        return Search(
            thread_id=self._replayer.history.target.thread,
            outcome=outcome,
            summary=summary.strip() + (f" The search ended early, as {cut_short}." if cut_short else ""),
            blamed=self._blamed_visit(best).id if best else None,
            suspect=suspect.id if suspect and not best else None,
            cheapest=best.record() if best and best.fixes else None,
            control=control.record() if best and control else None,
            replay=replay.record(),
            tried=tuple(arm.record() for arm in self._arms if arm.trials),
            usage=sum_usages(self._spent),
            cut_short=cut_short,
            notes=(*self._notes, UNGUARDED_WRITES_NOTE),
        )


def _rank(arm: _Arm) -> tuple[bool, float, bool, float, int]:
    """The cheapest fix; without one, the change that passed most often."""
    usage = arm.record().usage
    return not arm.fixes, -arm.passed / arm.trials, usage.cost_usd is None, usage.cost_usd or 0.0, usage.tokens or 0
