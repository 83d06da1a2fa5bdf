"""A research crew, written as a user would write it: Reknit's public API and an unchanged `openai` client."""

import json
import re
from typing import Any, Final

import httpx2
import openai
from openai.types.chat import ChatCompletionMessage

import reknit

_MOST_TURNS: Final = 8
_PROMPTS: Final = {
    "orchestrator": {
        "v1": "Say in a few words what to search for.",
        "v2": "Say in a few words what to search for. Refuse anything that you cannot verify: reply REFUSED.",
    },
    "searcher": {
        "v1": "Call the search tool once.",
        "v2": "Call the search tool again and again, until you are certain.",
    },
    "critic": {"v1": "Say which source answers the question, as [n]."},
    "summarizer": {
        "v1": "Answer in one sentence, with the figure from the source.",
        "v2": "Answer in one friendly sentence, and leave out figures.",
    },
}
_PLAN: Final = reknit.Plan(
    goal="Answer the question, and file the answer with the surveys",
    steps=[reknit.Step("file_answer", times=1, require="args.collection == 'surveys'")],
)
_SEARCH: Final = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Search the survey archive. Set `again` to get another turn.",
        "parameters": {
            "type": "object",
            "properties": {"query": {"type": "string"}, "again": {"type": "boolean"}},
            "required": ["query"],
        },
    },
}


class Crew:
    """An orchestrator, a searcher, a critic and a summarizer, who answer questions about depth surveys."""

    def __init__(self, client: openai.OpenAI, services: httpx2.Client, *, model: str | None = None) -> None:
        self._client = client
        self._services = services
        self._model = model  # for every role, in place of the release's
        self.pick_up_release()

        def search_snapshot(query: str, limit: int) -> list[str]:
            return self._documents("/snapshot", query, limit)

        @reknit.tool(read_only=True, fallback=search_snapshot)
        def search(query: str, limit: int) -> list[str]:
            return self._documents("/search", query, limit)

        @reknit.tool
        def file_answer(collection: str, station: int, answer: str) -> None:
            self._filed[collection, station] = answer

        self._search = search
        self._file = file_answer
        self._filed: dict[tuple[str, int], str] = {}

    def pick_up_release(self) -> None:
        """Fetch the current prompts' versions, models and collections."""
        self._release: dict[str, dict[str, str]] = self._services.get("/release").raise_for_status().json()

    def research(self, station: int) -> None:
        """Answer and file one question about a station, as one run."""
        question = f"What depth did survey station {station} record?"
        with reknit.run("research", plan=_PLAN) as run:
            self._services.get("/session", timeout=None).raise_for_status()  # no span covers this, so a hang is silent
            plan = self._ask("orchestrator", question)
            if plan.startswith("REFUSED"):
                run.fail("the orchestrator refused the question")
                return
            documents = self._gather(question, plan)
            sources = dict.fromkeys([documents[0], self._choose(question, documents)])
            answer = self._ask("summarizer", "\n".join([*sources, f"Question: {question}"]))
            collection = self._release["collections"]["odd" if station % 2 else "even"]
            self._file(collection, station, answer)
            run.score("grounded", grounded(answer, station, documents))

    def _gather(self, question: str, plan: str) -> list[str]:
        limit = reknit.knob("max_docs", 15)
        history: list[Any] = [{"role": "user", "content": f"{question}\n{plan}"}]
        documents: list[str] = []
        for _ in range(_MOST_TURNS):
            reply = self._chat("searcher", history, tools=[_SEARCH])
            call = reply.tool_calls[0] if reply.tool_calls else None
            if call is None or call.type != "function":
                break
            arguments = json.loads(call.function.arguments)
            # A small model's query often leaves out the station.
            documents = self._search(f"{question} {arguments.get('query', '')}", limit)
            if not arguments.get("again"):
                break
            history += [
                {"role": "assistant", "tool_calls": [call.to_dict()]},
                {"role": "tool", "tool_call_id": call.id, "content": f"Found {len(documents)} documents."},
            ]
        return documents or self._search(question, limit)

    def _choose(self, question: str, documents: list[str]) -> str:
        sources = {f"[{number}]": document for number, document in enumerate(documents, 1)}
        note = self._ask("critic", "\n".join([question, *(f"{label} {text}" for label, text in sources.items())]))
        return next((text for label, text in sources.items() if label in note), documents[0])

    def _ask(self, role: str, text: str) -> str:
        return self._chat(role, [{"role": "user", "content": text}]).content or ""

    def _chat(self, role: str, history: list[Any], **options: Any) -> ChatCompletionMessage:
        system = reknit.prompt(role, _PROMPTS[role], current=self._release["prompts"][role])
        reply = self._client.chat.completions.create(
            model=self._model or self._release["models"][role],
            messages=[{"role": "system", "content": system}, *history],
            max_tokens=48,
            temperature=0,
            **options,
        )
        message: ChatCompletionMessage = reply.choices[0].message
        return message

    def _documents(self, path: str, query: str, limit: int) -> list[str]:
        found: list[str] = self._services.post(path, json={"text": query, "limit": limit}).raise_for_status().json()
        return found


def grounded(answer: str, station: int, documents: list[str]) -> float:
    """1 if the answer gives the depth that a retrieved document gives for this station."""
    fact = re.search(rf"station {station} recorded a depth of (\d+)", "\n".join(documents))
    return float(fact is not None and fact[1] in re.findall(r"\d+", answer))
