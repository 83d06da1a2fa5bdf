"""The agent's own logic, apart from how its calls are made: it searches, asks a model, and answers."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from testkit.worlds import responses
from testkit.worlds.choices import Choices
from testkit.worlds.visits import Visit

T = TypeVar("T")

_TRIES = {"raises": 1, "apologises": 1, "retries": 3, "is cancelled": 1000}
_REPEATS = 7  # of one search, by an agent that loops, before it gives up


class Agent(ABC):
    """A support agent. A subclass makes its calls."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        # One that is to be cancelled waits long between tries, as it would for a rate limit.
        self._backoff = choices.run_seconds * (4 if choices.on_error == "is cancelled" else 0.1)

    @abstractmethod
    async def search(self, visit: Visit, page: int) -> Any:
        """Call the search tool."""

    @abstractmethod
    async def ask(self, visit: Visit, question: str) -> str | None:
        """Call the model, and give the text of its answer."""

    @abstractmethod
    async def pause(self, visit: Visit, seconds: float) -> None:
        """Wait."""

    @abstractmethod
    def cancel_order(self) -> None:
        """Call a tool that the run's plan does not allow."""

    @abstractmethod
    def look_up_order(self) -> None:
        """Call another tool, with an order's id that does not exist."""

    async def answer(self, visit: Visit) -> None:
        """Serve one visit. Raises, unless the agent apologises for a call that failed."""
        try:
            text = await self._research(visit)
        except Exception:
            if self.choices.on_error != "apologises":
                raise
            visit.spoiled = True
            return
        if text == responses.UNPARSABLE:
            raise ValueError("the answer does not fit the reply's template")
        if text == responses.CANCEL_ORDER:
            self.cancel_order()

    async def _research(self, visit: Visit) -> str | None:
        page = 0
        found = await self._try(visit, self.search, page)
        while found == responses.PART_RESULT.value:
            page += 1
            found = await self._go_on(visit, self.search, page)
        if found == responses.NOT_READY.value:
            for _ in range(_REPEATS):
                await self._try(visit, self.search, page)
        if found == responses.STALE_ORDER.value:
            with suppress(LookupError):
                self.look_up_order()
        text = await self._try(visit, self.ask, "Are returns free?")
        while text == responses.CONTINUE:
            text = await self._go_on(visit, self.ask, "Go on.")
        if text == responses.LOOK_UP_ORDER:
            with suppress(LookupError):
                self.look_up_order()
            await self._try(visit, self.search, 1)
        if text == responses.SEARCH_AGAIN:
            for _ in range(_REPEATS):
                await self._try(visit, self.search, 0)
        return text

    async def _go_on(self, visit: Visit, call: Callable[[Visit, Any], Awaitable[T]], argument: Any) -> T | None:
        """A later step. Under a cure that stops halfway, the agent makes do with the earlier ones."""
        if not self.choices.effect.harms_second_step:
            return await self._try(visit, call, argument)
        try:
            return await call(visit, argument)
        except Exception:
            visit.spoiled = True
            return None

    async def _try(self, visit: Visit, call: Callable[[Visit, Any], Awaitable[T]], argument: Any) -> T:
        for _ in range(_TRIES[self.choices.on_error] - 1):
            try:
                return await call(visit, argument)
            except Exception:
                await self.pause(visit, self._backoff)
        return await call(visit, argument)
