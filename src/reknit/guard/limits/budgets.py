"""Budgets. A call reserves before it goes out and settles after, under the guard's lock."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Final, NamedTuple

from msgspec import Struct

from reknit.common.figures import dollars
from reknit.guard.errors import BudgetExceeded
from reknit.protocol.leases import Lease

UNCAPPED_OUTPUT: Final = 4096  # tokens that an answer is taken to need where nothing more is known
_ROUNDING: Final = 1e-12
UNREAD: Final = 10.0  # seconds after which a stream that nobody reads is not waited for
_UNANSWERED: Final = 1800.0  # the same for a provider: the clients' three tries of ten minutes each


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """The most that a run, a session or a service's day may use. A limit that is left out does not apply.

    Args:
        usd: Dollars spent on model calls.
        tokens: Input and output tokens together.
        steps: Model calls and tool calls together.
        seconds: Time, which is checked before each call.
        cheaper: For a model, the one to send its calls to once the money runs short.
        cheaper_at: The share of `usd` from which `cheaper` applies.

    Example:
        reknit.Budget(usd=0.50, steps=40, cheaper={"gpt-4o": "gpt-4o-mini"})
    """

    usd: float | None = None
    tokens: int | None = None
    steps: int | None = None
    seconds: float | None = None
    cheaper: Mapping[str, str] = field(default_factory=dict)
    cheaper_at: float = 0.8

    def __post_init__(self) -> None:
        for name in ("usd", "tokens", "steps", "seconds"):
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0):
                raise ValueError(f"a budget's {name} must be a number, zero or more, not {value!r}")
        if not 0 <= self.cheaper_at <= 1:
            raise ValueError(f"cheaper_at is a share of the budget, from 0 to 1, not {self.cheaper_at!r}")
        if self.cheaper and self.usd is None:
            raise ValueError("`cheaper` takes over at a share of the dollars, so the budget needs `usd`")


class HeldElsewhere(NamedTuple):
    """What calls in flight in other processes have reserved."""

    usd: float = 0.0
    tokens: int = 0
    calls: int = 0
    can_settle: bool = False  # one of them is worth waiting for


class Tally:
    """What a run or a session has used in this process, and what its calls in flight may yet use."""

    usd = 0.0
    tokens = 0
    steps = 0
    seconds = 0.0
    held_usd = 0.0
    held_least_usd = 0.0
    held_tokens = 0
    held_elsewhere = HeldElsewhere()
    reservations: "set[Reservation] | None" = None
    # Reserved by calls whose usage never came, beyond their estimates. It counts in budgets, and in no reported cost.
    assumed_usd = 0.0
    assumed_tokens = 0
    longest_answer = 0  # in tokens
    priced = True  # the cost of every call is known
    # For a session:
    runs = 0  # under way
    budgeted = False
    elsewhere: Mapping[str, float] | None = None  # its totals in other processes
    fetched_at = -inf  # when those were asked for

    def totals(self) -> dict[str, float]:
        """What this process has used, by kind."""
        usd = self.usd + self.assumed_usd
        tokens = self.tokens + self.assumed_tokens
        return {"usd": usd, "tokens": tokens, "steps": self.steps, "seconds": self.seconds}

    def used(self, what: str) -> float:
        """The use of one kind, such as "usd", here and in other processes."""
        own: float = getattr(self, what)
        if what == "usd":
            own += self.assumed_usd
        elif what == "tokens":
            own += self.assumed_tokens
        return own + self.elsewhere.get(what, 0) if self.elsewhere else own

    def calls_in_flight(self) -> int:
        """How many calls hold a reservation on it."""
        return len(self.reservations or ()) + self.held_elsewhere.calls

    def can_settle(self, now: float, blocked_thread: int | None) -> bool:
        """Whether any of those calls can still end while `blocked_thread` waits for it."""
        own = list(self.reservations or ())
        return self.held_elsewhere.can_settle or any(one.can_settle(now, blocked_thread) for one in own)

    def forget_reservations(self) -> None:
        """Hold nothing, leaving no rounding error behind."""
        self.reservations = None
        self.held_tokens = 0
        self.held_usd = 0.0
        self.held_least_usd = 0.0


class AnswerSize(Struct, frozen=True):
    """What is known of the answer to a call that sets no cap, in tokens."""

    usd_per_token: float
    usual: int  # the longest of late, or 0
    awaited: float  # the call waits for room for this many, or for all that is left
    alone: float  # it takes this many if no other call is in flight, as far as that leaves room for others
    most: int  # with room for this many, it needs no cap
    can_resend: bool  # if a cap cuts it short


class Need(Struct, frozen=True):
    """What a model call may use: `least` must fit, and `most` is reserved. Dollars are None at an unknown price."""

    model: str
    prompt_tokens: int
    prompt_usd: float | None
    least_tokens: int
    most_tokens: int
    least_usd: float | None
    most_usd: float | None
    capped: bool
    answer: AnswerSize | None = None  # if the guard is to choose the cap
    doubt: float = 0.0  # the prompt may prove this many times its estimate larger, as the model has yet to count one
    overruns: bool = False  # its model has passed caps, so `most` is only its longest answer of late
    price_is_guess: bool = False  # its first answer may show that it is a dearer model
    exhausts: "Limit | None" = None  # the limit of which that cap is all that is left


@dataclass(slots=True)
class Limit:
    """A budget in force on a tally."""

    budget: Budget
    tally: Tally
    owner: str  # "the run", "the session"
    began: float  # by the guard's clock
    lease: Lease | None = None  # the cure that set it
    inner: bool = False  # it belongs to a block inside a run, and stops only that block
    refusal: BudgetExceeded | None = None

    def shortfall(self, need: Need | None, now: float, *, held: bool = False) -> str | None:
        """Why one more step does not fit what is left or, with `held`, what calls in flight have not reserved of it."""
        budget = self.budget
        tally = self.tally
        if budget.steps is not None and tally.used("steps") >= budget.steps:
            return f"{self.owner} has taken its {budget.steps} steps"
        if budget.seconds is not None and tally.used("seconds") + now - self.began >= budget.seconds:
            return f"{self.owner} has used its {budget.seconds:g} seconds"
        if need is None:
            return None
        # A cure must not stop healthy runs merely for setting a generous cap.
        whole = (need.capped or (held and need.overruns and need.answer is None)) and self.lease is None
        if budget.tokens is not None:
            left = self.tokens_left(held=held)
            tokens = need.most_tokens if whole else need.least_tokens
            if tokens > left:
                left = max(left, 0)
                return f"{self.owner} has {left:,.0f} of its {budget.tokens:,} tokens free; the call may use {tokens:,}"
        if budget.usd is None:
            return None
        usd = need.most_usd if whole else need.least_usd
        if usd is None and self.lease is None:
            return (
                f"{self.owner} has a budget in dollars, but the price of {need.model!r} is unknown; "
                "give it in dollars for a million tokens, "
                f"with reknit.init(prices={{{need.model!r}: reknit.Price(input=..., output=...)}}) "
                "or, for `reknit exec` or a gateway, with "
                f"`gateway: {{prices: {{{need.model!r}: {{input: ..., output: ...}}}}}}` in reknit.yaml"
            )
        left = self.usd_left(held=held)
        if usd and usd > left + _ROUNDING:
            free = dollars(max(left, 0))
            return f"{self.owner} has {free} of its ${budget.usd:g} free; the call may cost {dollars(usd)}"
        return None

    def tokens_left(self, *, held: bool) -> float:
        """The tokens that are not used or, with `held`, neither used nor reserved."""
        if self.budget.tokens is None:
            return inf
        tally = self.tally
        left = self.budget.tokens - tally.used("tokens")
        return left - tally.held_tokens - tally.held_elsewhere.tokens if held else left

    def usd_left(self, *, held: bool) -> float:
        """The same in dollars."""
        if self.budget.usd is None:
            return inf
        tally = self.tally
        left = self.budget.usd - tally.used("usd")
        if not held:
            return left
        return left - tally.held_elsewhere.usd - (tally.held_usd if self.lease is None else tally.held_least_usd)

    def answer_room(self, need: Need, *, held: bool) -> float:
        """The output tokens that fit beside the prompt of a call whose cap the guard chooses."""
        assert need.answer is not None
        room = inf if self.budget.tokens is None else self.tokens_left(held=held) - need.prompt_tokens
        usd = self.usd_left(held=held) - (need.prompt_usd or 0.0) + _ROUNDING
        if need.answer.usd_per_token:
            return min(room, usd / need.answer.usd_per_token)
        return room if usd >= 0 or not need.prompt_usd else 0.0

    def cheaper(self, need: Need, now: float) -> str | None:
        """The model to send instead, once enough is spent or this one no longer fits."""
        budget = self.budget
        if budget.usd is None or need.model not in budget.cheaper:
            return None
        due = self.tally.used("usd") >= budget.cheaper_at * budget.usd or self.shortfall(need, now)
        if need.answer is not None and self.answer_room(need, held=False) < need.answer.usual:
            due = True
        return budget.cheaper[need.model] if due else None


class Reservation:
    """What a model call holds of its budgets until it settles. Make and release it under the guard's lock."""

    _thread: int | None  # which must go on running for it to settle

    def __init__(self, need: Need, tallies: Iterable[Tally], now: float) -> None:
        self.need = need
        self._tallies = tallies
        self.awaits_provider(now)
        for tally in tallies:
            if tally.reservations is None:
                tally.reservations = set()
            tally.reservations.add(self)
            tally.held_tokens += need.most_tokens
            tally.held_usd += need.most_usd or 0.0
            tally.held_least_usd += need.least_usd or 0.0

    def release(self) -> None:
        """Give back what it holds."""
        need = self.need
        for tally in self._tallies:
            if tally.reservations is None or self not in tally.reservations:  # the process has forked
                continue
            tally.reservations.discard(self)
            if not tally.reservations:
                tally.forget_reservations()
                continue
            tally.held_tokens -= need.most_tokens
            tally.held_usd -= need.most_usd or 0.0
            tally.held_least_usd -= need.least_usd or 0.0

    def awaits_provider(self, now: float) -> None:
        """Note that the call waits for its provider, in this thread."""
        self._thread = threading.get_ident()
        self._until = now + _UNANSWERED

    def awaits_reader(self, now: float) -> None:
        """Note that the call is a stream, which any thread may read, so only time shows it abandoned."""
        self._thread = None
        self._until = now + UNREAD

    def can_settle(self, now: float, blocked_thread: int | None) -> bool:
        """Whether it can still end while `blocked_thread` waits for it."""
        return now < self._until and (blocked_thread is None or blocked_thread != self._thread)
