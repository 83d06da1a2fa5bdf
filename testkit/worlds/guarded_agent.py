"""The agent as a user of Reknit would write it: in runs of a real guard, with a tool and the openai client."""

import asyncio
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any

import reknit
from testkit.worlds.agent import Agent
from testkit.worlds.backends import PRICES, Backends
from testkit.worlds.client import create_completion
from testkit.worlds.visits import Visit

_PROMPTS = {"v1": "Answer briefly.", "v2": "Answer briefly, and cite a document."}
_PLAN = reknit.Plan(goal="Answer a question", steps=[reknit.Step("send_reply")])
_MAX_DOCS = 15
_SAMPLED = 0.25  # the share of runs that get a score, where scores are sampled

_visit: ContextVar[Visit] = ContextVar("visit")


class GuardedAgent(Agent):
    """One process of the service."""

    def __init__(self, backends: Backends, *, full: bool) -> None:
        super().__init__(backends.choices)
        prices = {model: reknit.Price(input=price[0], output=price[1]) for model, price in PRICES.items()}
        self.guard = reknit.Guard(prices=prices)
        self._backends = backends
        self._full = full
        self._plan = _PLAN if "plan_drift" in self.choices.fault.modes else None
        self._search = self.guard.tool(name="search", read_only=True, fallback=self._search_cache)(self._search_index)
        self._look_up_order = self.guard.tool(name="look_up_order", read_only=True)(_find_no_order)
        self._cancel_order = self.guard.tool(name="cancel_order")(lambda: "cancelled")

    async def handle(self, visit: Visit, prompt_version: str) -> None:
        """Serve one visit as a web handler would, cancelling the run if its user leaves."""
        loop = asyncio.get_running_loop()
        _visit.set(visit)
        with suppress(Exception):  # the user gets an error page
            async with (
                asyncio.timeout(visit.patience),
                self.guard.run("answer", session=visit.session, plan=self._plan) as run,
            ):
                self._read_settings(visit, prompt_version)
                await self.answer(visit)
                visit.answered = True
                self._score(visit, run)
        visit.seconds = loop.time() - visit.began
        visit.ended = True

    async def search(self, visit: Visit, page: int) -> Any:
        return await self._search("returns", page)

    async def ask(self, visit: Visit, question: str) -> str | None:
        completion = await create_completion(self._backends, visit, question, full=self._full)
        return completion.choices[0].message.content

    async def pause(self, visit: Visit, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def look_up_order(self) -> None:
        self._look_up_order("A-17-")

    def cancel_order(self) -> None:
        self._cancel_order()

    def _read_settings(self, visit: Visit, prompt_version: str) -> None:
        if self.choices.cure == "roll_back_prompt":
            visit.treated = reknit.prompt("answer", _PROMPTS, current=prompt_version) != _PROMPTS[prompt_version]
        if self.choices.cure == "set_knob":
            visit.treated = reknit.knob("max_docs", _MAX_DOCS) != _MAX_DOCS

    def _score(self, visit: Visit, run: reknit.Run) -> None:
        """Only a run that returned something is scored, as in a real service."""
        scores = self.choices.scores
        if scores == "none" or (scores == "sampled" and visit.random.random() >= _SAMPLED):
            return
        value = visit.random.uniform(0.7, 1) if visit.served else visit.random.uniform(0, 0.3)
        if scores != "late":
            run.score("quality", value)
            return
        delay = self.choices.score_delay * visit.random.uniform(0.5, 1.5)
        asyncio.get_running_loop().call_later(delay, self.guard.score, run.id, "quality", value, context=Context())

    async def _search_index(self, query: str, page: int) -> Any:
        return await self._call_search(page, is_fallback=False)

    async def _search_cache(self, query: str, page: int) -> Any:
        return await self._call_search(page, is_fallback=True)

    async def _call_search(self, page: int, *, is_fallback: bool) -> Any:
        result, seconds = self._backends.search(_visit.get(), is_fallback=is_fallback)
        await asyncio.sleep(seconds)
        if result.error:
            raise result.error
        return result.value


def _find_no_order(order: str) -> None:
    raise LookupError(order)
