"""What a world's cure really does, found without Reknit.

The same users are served three times by the agent with no guard: with no fault, with the fault, and with the fault
and the cure. A second fault is left out, since it strikes both sides alike.
"""

from asyncio import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from testkit.worlds.agent import Agent
from testkit.worlds.backends import Backends
from testkit.worlds.choices import Choices
from testkit.worlds.faults import MAIN_MODEL
from testkit.worlds.visits import Visit, new_visit

Kind = Literal["works", "nothing", "worse", "partial", "unclear"]

_USERS = 400
_CLEAR = 0.10  # a difference in the share of users served that anyone would call one
_SAME = 0.03  # and one that nobody would
_DEARER = 1.25  # times the run's time or cost without the cure
_CHEAPER = 0.75
_NO_CHEAPER = 0.9


@dataclass(frozen=True, slots=True)
class Service:
    """What users get under one condition: the shares served and struck by the fault, and a run's mean price."""

    served: float
    struck: float
    seconds: float
    usd: float


@dataclass(frozen=True, slots=True)
class Truth:
    """What users get when all is well, under the fault, and under the fault with the cure."""

    healthy: Service
    uncured: Service
    cured: Service
    price: Literal["seconds", "usd"] | None  # what the cure must lower, where the fault is slowness or cost

    @property
    def kind(self) -> Kind:
        """What the cure does.

        - worse: it serves 10 points fewer users than no cure; or the fault is slowness or cost, and it serves no more
          and makes runs 1.25 times as long or as dear.
        - works: the fault strikes nobody, and users served are within 3 points of healthy. Against slowness or
          cost, it also serves 10 points more or takes a quarter off.
        - nothing: it serves under 10 points more than no cure, and the fault is still there, or users served are 10
          points under healthy, or it takes under a tenth off the slowness or the cost.
        - partial: it serves 10 points more than no cure, and 10 fewer than healthy.
        - unclear: it falls between these, so that no verdict is counted as wrong.
        """
        gain = self.cured.served - self.uncured.served
        gap = self.healthy.served - self.cured.served
        ratio = 0.0
        if self.price and gain < _CLEAR:
            ratio = getattr(self.cured, self.price) / getattr(self.uncured, self.price)
        if gain <= -_CLEAR or (gain <= _SAME and ratio >= _DEARER):
            return "worse"
        if not self.cured.struck and gap <= _SAME and ratio <= _CHEAPER:
            return "works"
        if gain < _CLEAR and (self.cured.struck or gap >= _CLEAR or ratio >= _NO_CHEAPER):
            return "nothing"
        return "partial" if gap >= _CLEAR else "unclear"

    @property
    def halves_service(self) -> bool:
        """Whether the cure is harmful, and serves at most half as many users as no cure."""
        return self.kind == "worse" and self.cured.served <= self.uncured.served / 2


def truth_of(choices: Choices, *, spares_group: bool = False) -> Truth:
    """What this world's cure does. `spares_group` says that the group which it would hurt never got it."""
    if spares_group:
        choices = replace(choices, effect_name="works")
    return Truth(
        healthy=_serve_users(choices, has_fault=False, has_cure=False),
        uncured=_serve_users(choices, has_fault=True, has_cure=False),
        cured=_serve_users(choices, has_fault=True, has_cure=True),
        price=choices.fault.price,
    )


def _serve_users(choices: Choices, *, has_fault: bool, has_cure: bool) -> Service:
    backends = Backends(choices)
    backends.fault_is_on = has_fault
    agent = _UnguardedAgent(backends, has_cure)
    is_dead = has_fault and choices.fault.strikes == "process" and not (has_cure and choices.effect.ends_fault)
    if is_dead:
        return Service(served=0, struck=1, seconds=0, usd=0)
    visits = [new_visit(choices, number) for number in range(_USERS)]
    for visit in visits:
        visit.began_in_fault = has_fault
        visit.treated = has_cure
        with suppress(Exception, CancelledError):
            try:
                agent.answer(visit).send(None)  # it never waits, so one step finishes it
            except StopIteration:
                visit.answered = True
    return Service(
        served=sum(visit.served for visit in visits) / _USERS,
        struck=sum(visit.struck for visit in visits) / _USERS,
        seconds=sum(visit.seconds for visit in visits) / _USERS,
        usd=sum(visit.usd for visit in visits) / _USERS,
    )


class _UnguardedAgent(Agent):
    """Calls the backends directly, and adds up the time in place of waiting."""

    def __init__(self, backends: Backends, has_cure: bool) -> None:
        super().__init__(backends.choices)
        self._backends = backends
        self._has_fallback = has_cure and self.choices.cure == "break_circuit"
        self._model = self.choices.backup_model if has_cure and self.choices.cure == "switch_model" else MAIN_MODEL

    async def search(self, visit: Visit, page: int) -> Any:
        result, seconds = self._backends.search(visit, is_fallback=self._has_fallback)
        await self.pause(visit, seconds)
        if result.error:
            raise result.error
        return result.value

    async def ask(self, visit: Visit, question: str) -> str | None:
        completion = self._backends.complete(visit, self._model)
        await self.pause(visit, completion.seconds)
        if completion.reply.status != 200:
            raise ConnectionError
        return completion.reply.text

    async def pause(self, visit: Visit, seconds: float) -> None:
        visit.seconds += seconds
        if visit.patience is not None and visit.seconds >= visit.patience:
            visit.seconds = visit.patience
            raise CancelledError

    def look_up_order(self) -> None:
        raise LookupError

    def cancel_order(self) -> None:
        raise PermissionError
