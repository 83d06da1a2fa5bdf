"""What the crew talks to: the provider, the search service and its own release settings, all simulated.

None of it knows of Reknit. A cure works here only if it really changed the request.
"""

import random
import threading
from dataclasses import dataclass

import msgspec

from reknit.demo.harness.chat import ChatRequest
from reknit.demo.harness.serving import JsonServer, Reply, Request, error_reply
from reknit.demo.research import provider
from reknit.demo.research.conditions import Conditions, chance, station

_APPENDIX = " The line was checked against the tide gauge before and after each sounding." * 20


@dataclass(frozen=True, slots=True)
class Query:
    """A request to the search service."""

    text: str
    limit: int


class Archive:
    """A simulated search service, over an invented archive of depth surveys."""

    def __init__(self, *, abstracts: bool) -> None:
        """`abstracts` keeps documents short, for a model that charges real time or money."""
        self._appendix = "" if abstracts else _APPENDIX

    def search(self, query: Query, conditions: Conditions) -> Reply:
        """The documents that match, unless the service fails."""
        if random.random() < conditions.search_errors:
            return error_reply(503, "a search shard is unavailable")
        return self.snapshot(query, conditions)

    def snapshot(self, query: Query, conditions: Conditions) -> Reply:
        """The documents that match in last night's copy of the index, which is always up."""
        first = int(station(query.text) or 1000)
        flooded = chance("flooded", first) < conditions.flooded_queries
        matches = 15 if flooded else 1 + int(8 * chance("matches", first))
        return 200, [self._document(first + rank) for rank in range(min(matches, query.limit))]

    def _document(self, number: int) -> str:
        depth = 20 + int(900 * chance("depth", number))
        return f"Survey station {number} recorded a depth of {depth} metres.{self._appendix}"


class World:
    """The server of all that the crew talks to."""

    def __init__(self, *, abstracts: bool = False) -> None:
        self._conditions = Conditions()
        self._archive = Archive(abstracts=abstracts)
        self._sessions: set[str] = set()
        self._stuck: set[str] = set()
        self._changed = threading.Condition()
        self._server = JsonServer(self._answer)
        self.url = self._server.url

    def set(self, conditions: Conditions) -> None:
        """Change the conditions, for every request from now on."""
        with self._changed:
            if conditions.gateway_stuck != self._conditions.gateway_stuck:
                # Only the sessions open at this moment hang, so a client that starts afresh gets through.
                self._stuck = set(self._sessions) if conditions.gateway_stuck else set()
            self._conditions = conditions
            self._changed.notify_all()

    def close(self) -> None:
        """Release any request that hangs, and stop serving."""
        self.set(Conditions())
        self._server.close()

    def _answer(self, request: Request) -> Reply:
        match request.method, request.path:
            case "POST", "/v1/chat/completions":
                return provider.complete(msgspec.json.decode(request.body, type=ChatRequest), self._conditions)
            case "POST", "/search":
                return self._archive.search(msgspec.json.decode(request.body, type=Query), self._conditions)
            case "POST", "/snapshot":
                return self._archive.snapshot(msgspec.json.decode(request.body, type=Query), self._conditions)
            case "GET", "/session":
                self._pass_gateway(request.headers.get("X-Gateway-Session", ""))
                return 200, {}
            case "GET", "/release":
                return 200, self._release()
        return error_reply(404, "the simulated world has no such address")

    def _pass_gateway(self, session: str) -> None:
        with self._changed:
            self._sessions.add(session)
            self._changed.wait_for(lambda: session not in self._stuck)

    def _release(self) -> dict[str, dict[str, str]]:
        now = self._conditions
        return {
            "prompts": {
                "orchestrator": now.orchestrator_prompt,
                "searcher": now.searcher_prompt,
                "critic": "v1",
                "summarizer": now.summarizer_prompt,
            },
            "collections": {"even": "surveys", "odd": now.odd_collection},
            "models": {
                "orchestrator": "gpt-4.1-mini",
                "searcher": "gpt-4.1-nano",
                "critic": "gpt-4o-mini",
                "summarizer": now.summarizer_model,
            },
        }
