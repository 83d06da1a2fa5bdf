"""What the crew talks to: the provider, the search service and its own release settings, all simulated.

None of it knows of Reknit. A cure works here only if it really changed the request.
"""

import threading

import msgspec

from reknit.demo.harness.serving import JsonServer, Reply, Request, refusal
from reknit.demo.research import provider
from reknit.demo.research.archive import Archive, Query
from reknit.demo.research.conditions import Conditions


class World:
    def __init__(self, *, abstracts: bool = False) -> None:
        self._conditions = Conditions()
        self._archive = Archive(abstracts=abstracts)
        self._sessions: set[str] = set()
        self._stuck: set[str] = set()
        self._changed = threading.Condition()
        self._server = JsonServer(self._answer)
        self.url = self._server.url

    def set(self, conditions: Conditions) -> None:
        with self._changed:
            if conditions.gateway_stuck != self._conditions.gateway_stuck:
                # Only the sessions open at this moment hang, so a client that starts afresh gets through.
                self._stuck = set(self._sessions) if conditions.gateway_stuck else set()
            self._conditions = conditions
            self._changed.notify_all()

    def close(self) -> None:
        self.set(Conditions())
        self._server.close()

    def _answer(self, request: Request) -> Reply:
        match request.method, request.path:
            case "POST", "/v1/chat/completions":
                self._pass_gateway(request.headers.get("X-Gateway-Session", ""))
                return provider.complete(msgspec.json.decode(request.body, type=provider.Chat), self._conditions)
            case "POST", "/search":
                return self._archive.search(msgspec.json.decode(request.body, type=Query), self._conditions)
            case "POST", "/snapshot":
                return self._archive.snapshot(msgspec.json.decode(request.body, type=Query), self._conditions)
            case "GET", "/release":
                return 200, self._release()
        return refusal(404, "the simulated world has no such address")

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
