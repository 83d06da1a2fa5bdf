"""A call to a model that the guard notices and cannot count."""

import re
from typing import Final

from reknit.formats import format_for
from reknit.guard.calls import Call
from reknit.guard.limits.budgets import Budget
from reknit.guard.runs import Frame, current
from reknit.guard.state import GuardState
from reknit.guard.telemetry.spans import text
from reknit.protocol import names

# Routes that name their model, or that nothing but a model's API has.
_SURELY_BILLED: Final = re.compile(
    r":(stream)?(generateContent|rawPredict)$|:(batchE|e)mbedContents?$|/models/[^/]+:predict(LongRunning)?$"
    r"|:(batchGenerateContent|asyncBatchEmbedContent)$|/locations/[^/]+/batchPredictionJobs$"
    r"|/model/.+/(converse|converse-stream|invoke|invoke-with-response-stream)$|/chat/completions$"
    r"|/v1/(audio/(speech|transcriptions|translations)|images/(generations|edits|variations)|messages/batches)$",
    re.IGNORECASE,
)
# Other APIs have these routes too, so they count only where the request names a model.
_MAYBE_BILLED: Final = re.compile(
    r"/(completions|embeddings|interactions|responses/compact)$"
    r"|/(api/(chat|generate|embed)|v[12]/(chat|complete|generate|embed|ocr|rerank))$"
)
_BILLED_AT_PROVIDERS: Final = re.compile(
    r"/(completions|batches|runs|submit_tool_outputs|compact|videos(/edits|/extensions|/.+/remix)?)$"
    r"|/images/|/audio/(speech|transcriptions|translations)$|/realtime/calls$"
)


def is_model_route(path: str, *, names_model: bool) -> bool:
    """Whether a POST to this path, at any address, calls a model."""
    if _SURELY_BILLED.search(path):
        return True
    return names_model and (format_for(path) is not None or _MAYBE_BILLED.search(path) is not None)


def is_billed_route(path: str) -> bool:
    """Whether a POST that a provider's own client makes to this path, in no known format, uses a model."""
    return _BILLED_AT_PROVIDERS.search(path) is not None


def note_unseen_call(guard: GuardState, what: str, model: str | None = None, frame: Frame | None = None) -> None:
    """Leave the cost of the run unknown, or raise BudgetExceeded if a budget would have to count the call.

    `what` names such calls in the plural. Outside any run and any budget, the guard only warns.
    """
    guard.warn(f"{what} are not guarded: their cost is unknown, and a budget in dollars or tokens refuses them")
    settings = guard.settings
    if frame or current.get() or guard.default_frame or settings.budget or settings.daily_budget:
        _UnseenCall(guard, model, frame).note(what)


class _UnseenCall(Call):
    """Its span marks the moment when the call was made. How it ended is not known."""

    costs_money = True

    def __init__(self, guard: GuardState, model: str | None, frame: Frame | None) -> None:
        name = text(model or "unknown")
        super().__init__(guard, f"unseen {name}", {names.KIND: names.MODEL_CALL, names.MODEL: name}, frame)
        price = guard.settings.prices.get(name)
        self._is_free = price is not None and not (price.input or price.output)

    def note(self, what: str) -> None:
        self.check_latch()
        limits = self.limits()
        for limit in limits:
            if limit.lease is None and self._must_count(limit.budget):
                why = f"{limit.owner} has a budget, but {what} cannot be counted; make them outside the budget"
                if (refusal := self.over(limit, why)) is not None:
                    self.refuse(refusal)
        self.admit(limits)
        self.span.attributes[names.BLAMELESS] = "unseen"
        if self._is_free:
            self.span.attributes[names.COST] = 0.0
        with self.guard.lock:
            self.run.model_calls += 1
            for tally in self.tallies():
                tally.priced &= self._is_free
        self.close()

    def _must_count(self, budget: Budget) -> bool:
        return budget.tokens is not None or (budget.usd is not None and not self._is_free)

    def fail(self, error: BaseException) -> None:
        self.note_error(error)
        with self.guard.lock:
            self.run.model_calls += 1
        self.close()
