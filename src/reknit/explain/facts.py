"""An explanation is a list of whole facts, so that it can fit a budget by dropping some."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Final, Literal

from reknit.common.figures import dollars

Topic = Literal["summary", "error", "cause", "cure", "repeat", "time", "cost", "log"]

DEFAULT_TOKENS: Final = 1500
# Ids and figures split far finer than prose, so each digit, mark and byte outside ASCII counts as a token.
_TOKEN: Final = re.compile(rb" ?[A-Za-z][a-z]{0,3}|.", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Fact:
    """One statement of an explanation, which is kept or dropped whole."""

    topic: Topic
    weight: float  # the lightest is dropped first
    text: str
    span_id: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Explanation:
    """The facts about one run or incident."""

    kind: Literal["run", "incident"]
    id: str
    trace_ids: tuple[str, ...]
    facts: tuple[Fact, ...]  # in the order of reading
    dropped: int = 0

    @property
    def text(self) -> str:
        """The facts, one a line."""
        return "\n".join(fact.text for fact in self.facts)

    def within(self, budget: int) -> "Explanation":
        """The explanation cut to a budget of tokens."""
        kept = fit(self.facts, budget)
        return replace(self, facts=tuple(kept), dropped=self.dropped + len(self.facts) - len(kept))


def tokens(text: str) -> int:
    """The tokens in a text: an estimate that errs high, since tokenizers differ by model."""
    return len(_TOKEN.findall(text.encode(errors="replace")))


def fit(facts: Iterable[Fact], budget: int) -> list[Fact]:
    """The weightiest facts that fit a budget of tokens, in their own order."""
    kept = []
    for place, fact in sorted(enumerate(facts), key=lambda placed: -placed[1].weight):
        if len(fact.text) <= 5 * budget and (size := tokens(fact.text) + 1) <= budget:
            kept.append((place, fact))
            budget -= size
    return [fact for _, fact in sorted(kept, key=lambda placed: placed[0])]


def cost_text(priced_usd: float, unpriced_calls: int) -> str:
    """What some calls cost: a lower bound, or unknown, if any has no price."""
    if not unpriced_calls:
        return dollars(priced_usd)
    return f"at least {dollars(priced_usd)}" if priced_usd else dollars(None)
