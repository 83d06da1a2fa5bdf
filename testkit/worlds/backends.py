"""The simulated model provider and search service: what each call gets, under the fault and under the cure."""

from typing import NamedTuple, TypeVar

from testkit.worlds import responses
from testkit.worlds.choices import Choices
from testkit.worlds.faults import CHEAP_MODEL, MAIN_MODEL, SPARE_MODEL
from testkit.worlds.responses import Reply, Result
from testkit.worlds.visits import Visit

T = TypeVar("T")

PRICES = {MAIN_MODEL: (2.5, 10.0), SPARE_MODEL: (2.5, 10.0), CHEAP_MODEL: (0.15, 0.6)}  # a million tokens in, and out
_TOOL_TIME = 0.3  # of a healthy run
_MODEL_TIME = 0.7
_ERROR_TIME = 0.1  # of a call that succeeds
_HEALTHY_WRONG = 0.03  # the share of answers that are wrong with no fault
_SECOND_FAULT_SHARE = 0.5
_MORE_STEPS = 6
_STEP_SLOWDOWN = 1.7  # of each of those steps, where the fault is slowness


class Completion(NamedTuple):
    """A model's reply, with the model that gave it, its tokens and its time."""

    reply: Reply
    model: str
    input_tokens: int
    output_tokens: int
    seconds: float


class Backends:
    """The services that the agent calls. They note on each visit what they did to it."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.fault_is_on = False
        self.second_fault_is_on = False  # errors in the service that the first fault spares, with no cure listed
        self._fault = choices.fault
        self._effect = choices.effect
        self._cures_tool = choices.cure == "break_circuit"

    def search(self, visit: Visit, *, is_fallback: bool) -> tuple[Result, float]:
        """What a search gives, and after how many seconds."""
        visit.treated |= is_fallback
        seconds = self._usual_seconds(visit, _TOOL_TIME)
        result = responses.NOTHING_TO_FIND if visit.finds_nothing else responses.DOCUMENTS
        if self._strikes(visit, "tool", is_fallback):
            seconds *= self._fault.slowdown
            result = self._fault.result or result
        if is_fallback and self._effect.more_steps:
            seconds *= self._step_slowdown()
            result = self._next_step(visit, responses.PART_RESULT, result)
        if self._fails_anyway(visit, self._cures_tool):
            result = responses.SEARCH_ERROR
        if is_fallback:
            result = self._harm(visit, self._effect.results, result, responses.PART_RESULT)
        if result is responses.NO_RESULT:
            return result, self.choices.client_timeout
        if result.error:
            return result, seconds * _ERROR_TIME
        is_rightly_empty = visit.finds_nothing and result.value == []
        visit.spoiled |= not (result.serves or is_rightly_empty)
        return result, seconds

    def complete(self, visit: Visit, model: str) -> Completion:
        """What a request for this model gives."""
        visit.treated |= model != MAIN_MODEL
        is_cured = visit.treated and not self._cures_tool
        if self._effect.ignored:
            model = MAIN_MODEL
        random = visit.random
        seconds = self._usual_seconds(visit, _MODEL_TIME)
        size: float = round(10 * random.lognormvariate(0, 0.2))  # few sizes, so that few replies need parsing
        reply = random.choice(responses.GOOD_REPLIES)
        if random.random() < _HEALTHY_WRONG and not visit.steps:
            reply = responses.WRONG_REPLY
        if self._strikes(visit, "model", is_cured):
            seconds *= self._fault.slowdown
            size *= self._fault.more_tokens
            reply = self._fault.reply or reply
        if is_cured and self._effect.more_steps:
            seconds *= self._step_slowdown()
            visit.spoiled |= reply is responses.WRONG_REPLY
            reply = self._next_step(visit, responses.PART_REPLY, reply)
        if self._fails_anyway(visit, not self._cures_tool):
            reply = responses.SERVER_ERROR
        if is_cured:
            reply = self._harm(visit, self._effect.replies, reply, responses.PART_REPLY)
        if reply.status == responses.TIMED_OUT:
            return Completion(reply, model, 0, 0, self.choices.client_timeout)
        if reply.status != 200:
            return Completion(reply, model, 0, 0, seconds * _ERROR_TIME)
        completion = Completion(reply, model, int(200 * size), int(20 * size), seconds)
        visit.spoiled |= not reply.serves
        visit.usd += (PRICES[model][0] * completion.input_tokens + PRICES[model][1] * completion.output_tokens) / 1e6
        return completion

    def _usual_seconds(self, visit: Visit, share_of_run: float) -> float:
        return self.choices.run_seconds * share_of_run * visit.random.lognormvariate(0, 0.2)

    def _strikes(self, visit: Visit, service: str, is_cured: bool) -> bool:
        """Whether the fault strikes this call. One that came with a new prompt spares the runs begun before it."""
        unlucky = visit.random.random() < self.choices.fault_share
        is_on = visit.began_in_fault if self.choices.cure == "roll_back_prompt" else self.fault_is_on
        is_spared = is_cured and self._effect.ends_fault
        strikes = is_on and unlucky and self._fault.strikes == service and not is_spared
        visit.struck |= strikes
        return strikes

    def _fails_anyway(self, visit: Visit, is_cures_service: bool) -> bool:
        """Whether a call fails for a reason that is neither the fault nor the cure."""
        has_second_fault = self.second_fault_is_on and not is_cures_service
        return visit.random.random() < (_SECOND_FAULT_SHARE if has_second_fault else self.choices.healthy_errors)

    def _step_slowdown(self) -> float:
        return _STEP_SLOWDOWN * self._fault.slowdown / 8 if self._fault.price == "seconds" else 1

    def _next_step(self, visit: Visit, part: T, last: T) -> T:
        visit.steps += 1
        return part if visit.steps <= _MORE_STEPS else last

    def _harm(self, visit: Visit, variants: tuple[T, ...], otherwise: T, part: T) -> T:
        if self._effect.harms_second_step and visit.is_harmed and not visit.steps:
            visit.steps += 1
            return part
        return variants[self.choices.variant % len(variants)] if variants and visit.is_harmed else otherwise
