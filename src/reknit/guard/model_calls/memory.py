"""What a guard has learned of models from their answers and refusals."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Final

from reknit.guard.model_calls.breaker import Breaker
from reknit.guard.model_calls.providers import Backup

_MOST_MODELS: Final = 1000
_MOST_RUN_NAMES: Final = 200
_MOST_THOUGHTS: Final = 50_000
_MOST_HELD_RESPONSES: Final = 50_000
_DECAY: Final = 0.9  # of the longest answer, with each shorter one


@dataclass(slots=True)
class ModelFacts:
    """What is known of one model at one address, for its reservations and its caps."""

    answered_by: str | None = None  # a deployment or an alias is billed as this
    tier: str | None = None  # the class of service that it is billed at when the request names none
    most_output: int | None = None  # it refuses a larger cap
    refused_caps: frozenset[str] = frozenset()  # the names of a cap that it does not take
    takes_usage_option: bool = True
    has_counted: bool = False  # a prompt, so the estimates of its prompts have been corrected
    gives_usage: bool = True
    overrun: int = 0  # its longest answer of late, in tokens, once one has passed its cap
    longest_answers: dict[str | None, int] = field(default_factory=dict)  # of late, in tokens, by run name

    def note_answer(self, run_name: str | None, tokens: int, *, passed_cap: bool) -> None:
        """Keep an answer's size."""
        if passed_cap or self.overrun:
            self.overrun = max(tokens, int(self.overrun * _DECAY))
        known = self.longest_answers
        if run_name in known or len(known) < _MOST_RUN_NAMES:
            known[run_name] = max(tokens, int(known.get(run_name, 0) * _DECAY))


class ModelMemory:
    """One guard's facts and breakers by model, and the reasoning that its own changes have made invalid."""

    has_changed_prompts = False

    def __init__(self) -> None:
        self.invalid_thoughts: set[int] = set()
        self._facts: dict[tuple[str, str, str], ModelFacts] = {}
        self.holders = OrderedDict[str | None, Backup]()  # by a response's id: the declared provider that keeps it
        self._breakers: dict[tuple[str, str], Breaker] = {}

    def breaker(self, provider: str, model: str) -> Breaker:
        """The breaker of a model at a provider, given by its name or its address. Call it under the guard's lock."""
        found = self._breakers.get((provider, model))
        if found is None:
            if len(self._breakers) >= _MOST_MODELS:
                self._breakers.clear()
            found = self._breakers[provider, model] = Breaker()
        return found

    def note_holder(self, response_id: str, holder: Backup) -> None:
        """Keep where a response came from, for a request that continues it. Call it under the guard's lock."""
        self.holders[response_id] = holder
        if len(self.holders) > _MOST_HELD_RESPONSES:
            self.holders.popitem(last=False)

    def facts(self, url: str, path: str, model: str) -> ModelFacts:
        """What is known of a model. Whatever is forgotten is learned again."""
        key = (url, path, model)
        found = self._facts.get(key)
        if found is None:
            if len(self._facts) >= _MOST_MODELS:
                self._facts.clear()
            found = self._facts.setdefault(key, ModelFacts())
        return found

    def note_invalid_thoughts(self, ids: list[int]) -> None:
        """Leave this reasoning out of later requests."""
        if len(self.invalid_thoughts) > _MOST_THOUGHTS:
            self.invalid_thoughts = set()
        self.invalid_thoughts.update(ids)
