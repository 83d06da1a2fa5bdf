"""Whether a run served its user, from the signs of its calls in any order."""

from collections.abc import Mapping
from typing import Any, Final

from msgspec import Struct

from reknit.protocol import names, signs

_MOST_TOOLS: Final = 256
_NEVER: Final = -1.0
_UNREAD: Final = ""  # in place of the sign of an answer whose content was not recorded
_ANSWERS: Final = (signs.OK, *signs.BAD_ANSWERS)
_RESULTS: Final = (signs.OK, signs.EMPTY, signs.ERROR)


class Attempts(Struct, omit_defaults=True, gc=False):
    """The latest of a run's calls to one tool, or to its models, that ended in each way."""

    success_began: float = _NEVER
    success_ended: float = _NEVER
    failure: tuple[float, str] | None = None  # when it ended, and what the run comes to if nothing makes up for it
    cancelled_began: float = _NEVER
    sign: tuple[float, str] | None = None  # when the latest answer or result that was read ended, and its sign

    def add(self, began: float, ended: float, failure: str | None, sign: str | None) -> None:
        """Add a call. `failure` is one of `signs.UNSERVED`, or None if it brought an answer or a result."""
        if failure is None:
            if began > self.success_began:
                self.success_began = began
            if ended > self.success_ended:
                self.success_ended = ended
        elif failure == signs.CANCELLED:
            self.cancelled_began = max(self.cancelled_began, began)
        else:
            self.failure = max(self.failure or (ended, failure), (ended, failure))
        if sign is not None and (self.sign is None or (ended, sign) > self.sign):
            self.sign = (ended, sign)

    def shortfall(self) -> str | None:
        """Why a call was left with nothing in its place, if one was.

        A failure is made up for by a call that began after it. The loser of a race is cancelled once the winner ends.
        """
        if self.cancelled_began > self.success_ended:
            return signs.CANCELLED
        return self.failure[1] if self.failure is not None and self.failure[0] > self.success_began else None


class RunOutcome(Struct, omit_defaults=True):
    """What a run's calls say of it so far. It is stored with the totals of another instrumentor's run."""

    models: Attempts | None = None
    labels: Attempts | None = None  # a classifier's one word makes up for no answer
    tools: dict[str, Attempts] = {}
    results: int = 0
    switch_ignored: bool = False

    def add(self, call: Mapping[str, Any], began: float, ended: float, *, failed: bool, is_label: bool = False) -> None:
        """Add a call, from its span's attributes and status. The times may be on any scale that keeps their order."""
        blameless = call.get(names.BLAMELESS)
        if blameless == "interrupt":
            return
        if call.get(names.KIND) == names.MODEL_CALL:
            sign = call.get(signs.ANSWER)
            if sign not in _ANSWERS:
                sign = _UNREAD if signs.FINISH in call else None
            failure = signs.MODEL_FAILED if failed and sign not in signs.BAD_ANSWERS else None
            attempts = self._of_models(is_label)
            self.switch_ignored |= call.get(signs.SWITCH) == signs.IGNORED
        elif blameless == "guard":  # a refusal that matters stops the run, or marks it as looped or off its plan
            return
        else:
            sign = call.get(signs.RESULT)
            sign = sign if sign in _RESULTS else None
            failure = (signs.ERROR_RESULT if sign == signs.ERROR else signs.TOOL_FAILED) if failed else None
            tool = str(call.get(names.TOOL))
            attempts = self.tools.get(tool) or self._first_of_tool(tool)
            self.results += sign is not None
        attempts.add(began, ended, signs.CANCELLED if blameless == "cancelled" else failure, sign)

    def _of_models(self, is_label: bool) -> Attempts:
        if is_label:
            self.labels = self.labels or Attempts()
            return self.labels
        self.models = self.models or Attempts()
        return self.models

    def _first_of_tool(self, tool: str) -> Attempts:
        attempts = Attempts()
        if len(self.tools) < _MOST_TOOLS:
            self.tools[tool] = attempts
        return attempts

    def stamps(self, run: Mapping[str, Any], *, failed: bool) -> dict[str, Any]:
        """The signs for the run's span, given that span's other attributes and its status."""
        answer = self._last_answer()
        reasons = {one.shortfall() for one in (self.models, self.labels, *self.tools.values()) if one is not None}
        if answer in signs.BAD_ANSWERS:
            reasons.add(signs.BAD_ANSWER)
        if run.get(names.RUN_LOOPED) is True:
            reasons.add(signs.LOOPED)
        if run.get(names.RUN_DRIFTED) is True:
            reasons.add(signs.LEFT_PLAN)
        if run.get(names.BLAMELESS) == "cancelled":
            reasons.add(signs.CANCELLED)
        elif failed or names.RUN_STOPPED in run:
            reasons.add(signs.FAILED)
        reasons.discard(None)
        stamps: dict[str, Any] = {signs.RUN_SERVED: not reasons, signs.RUN_RESULTS: self.results}
        if reasons:
            stamps[signs.RUN_UNSERVED] = next(reason for reason in signs.UNSERVED if reason in reasons)
        if answer:
            stamps[signs.RUN_ANSWER] = answer
        if empty := [tool for tool, one in self.tools.items() if one.sign is not None and one.sign[1] == signs.EMPTY]:
            stamps[signs.RUN_EMPTY_TOOLS] = ",".join(sorted(empty))
        if self.switch_ignored:
            stamps[signs.RUN_SWITCH_IGNORED] = True
        return stamps

    def _last_answer(self) -> str | None:
        """The sign of the last answer. A label stands for it only where there is no other, or it is bad and later."""
        answer = self.models.sign if self.models else None
        label = self.labels.sign if self.labels else None
        if label is not None and (answer is None or (label[1] in signs.BAD_ANSWERS and label > answer)):
            return label[1]
        return None if answer is None else answer[1]
