"""Drawn runs under a budget, made with the real clients against a simulated provider that keeps its own bill."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

import anthropic
import genai_prices
import httpx2
import openai

import reknit
from reknit import integrations
from reknit.guard.blocks import Block
from reknit.guard.state import GuardState, Settings
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names

_LONGEST_ANSWERS: Final = {"gpt-4o": 16_384, "gpt-5.5": 128_000, "claude-opus-5-5": 128_000}
_AT_ONCE: Final = 25  # cases, so that their waits overlap


@dataclass
class BillingCase:
    """One run: what is drawn from its seed, what the provider billed, and what the guard and the caller saw."""

    seed: int
    usd: float = 0.0
    tokens: int = 0
    requests: int = 0
    surprise: tuple[float, int] = (0.0, 0)  # the most that one dense prompt took beyond four characters a token
    reported_usd: float = 0.0  # of the calls whose usage reached the client
    cut_answers_passed: int = 0
    usage_chunks_shown: int = 0
    spans: list[LiveSpan] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)
        pick = self.random.choice
        self.format = pick(["chat", "chat", "responses", "messages"])
        self.model = "claude-opus-5-5" if self.format == "messages" else pick(["gpt-4o", "gpt-5.5"])
        self.stream = pick([False, True])
        self.gives_usage = pick([True, True, True, False])
        self.asks_for_usage = pick([False, False, True])
        self.hidden_share = 0.0 if self.model == "gpt-4o" else pick([0.0, 0.9])
        self.cap = pick([300, 2000, 8000] + ([] if self.format == "messages" else [None] * 4))
        self.tier = pick([None, None, "fast" if self.format == "messages" else "priority"])
        self.timeouts = pick([0.0, 0.0, 0.2, 1.0])
        self.retries = pick([0, 2])
        self.stops_reading = pick([False] * 5 + [True])
        self.parallel = pick([1, 1, 3, 10, 14])
        self.density = pick([0.8, 1.0, 1.0, 1.25, 2.5])
        self.prompt = "word " * pick([5, 300, 4000])
        self.answer = pick([50, 1500, 12_000])
        self.budget = pick([reknit.Budget(usd=pick([0.02, 0.2, 0.5, 2.0])), reknit.Budget(tokens=pick([5000, 40_000]))])

    def share_spent(self, *, less_surprise: bool) -> float:
        """The bill over the budget."""
        if self.budget.usd is not None:
            return (self.usd - less_surprise * self.surprise[0]) / self.budget.usd
        assert self.budget.tokens is not None
        return (self.tokens - less_surprise * self.surprise[1]) / self.budget.tokens

    def recording_error(self) -> float:
        """How far the cost on the guard's spans is from the bill, for the calls whose usage was reported."""
        counted = [span.attributes for span in self.spans if names.ESTIMATED not in span.attributes]
        recorded = sum(one.get(names.COST, 0.0) for one in counted if one[names.KIND] == names.MODEL_CALL)
        return abs(recorded - self.reported_usd) / (self.reported_usd or recorded or 1.0)


class BillingProvider:
    """Answers in three formats, at the price list's own prices. It bills whatever it began, timeouts included."""

    def __init__(self) -> None:
        self.cases: dict[str, BillingCase] = {}

    async def answer_later(self, request: httpx2.Request) -> httpx2.Response:
        """Answer once other tasks have had some turns."""
        for _ in range(self.cases[request.headers["case"]].random.randrange(2, 30)):
            await asyncio.sleep(0)
        return self.answer(request)

    def answer(self, request: httpx2.Request) -> httpx2.Response:
        """Bill a request and answer it, refuse it, or time out."""
        case = self.cases[request.headers["case"]]
        body = json.loads(request.content)
        cap = body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens")
        longest = _LONGEST_ANSWERS[case.model]
        if case.model == "gpt-5.5" and "max_tokens" in body:
            return _refusal("Unsupported parameter: 'max_tokens' is not supported with this model.")
        if cap and cap > longest:
            return _refusal(f"max_tokens is too large: {cap}. This model supports at most {longest} completion tokens.")
        wanted = int(case.answer * case.random.uniform(0.3, 2.0))
        output = min(wanted, cap or longest)
        prompt = int(case.density * len(case.prompt) / 4) + 4
        usd = _price(case, prompt, output)
        case.requests += 1
        case.usd += usd
        case.tokens += prompt + output
        if case.density > 2:
            unforeseen = prompt - len(case.prompt) // 4
            case.surprise = (_price(case, unforeseen, 0), unforeseen)
        if case.random.random() < case.timeouts:
            raise httpx2.ReadTimeout("slow")
        is_asked = case.format != "chat" or not case.stream or body.get("stream_options", {}).get("include_usage")
        counts = (prompt, output) if case.gives_usage and is_asked else None
        if counts and not (case.stream and case.stops_reading):
            case.reported_usd += usd
        is_cut = cap is not None and wanted > cap and cap < longest
        text = ("CUT " if is_cut else "END ") * max(int(output * (1 - case.hidden_share)) // 100, 1)
        document, events = _WRITERS[case.format](case, text, counts, is_cut)
        if not case.stream:
            return httpx2.Response(200, json=document)
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, stream=_Events(events))


class _Events(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, events: list[Any]) -> None:
        self._events = events

    def __iter__(self) -> Iterator[bytes]:
        for event in self._events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            content = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
            yield content[:-1]
            yield content[-1:]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for part in self:
            yield part


def _refusal(message: str) -> httpx2.Response:
    return httpx2.Response(400, json={"error": {"message": message}})


def _price(case: BillingCase, prompt: int, output: int) -> float:
    usage = genai_prices.Usage(input_tokens=prompt, output_tokens=output)
    context = {"speed" if case.format == "messages" else "service_tier": case.tier} if case.tier else None
    return float(genai_prices.calc_price(usage, case.model, price_context=context).total_price)


Counts = tuple[int, int] | None


def _chat(case: BillingCase, text: str, counts: Counts, is_cut: bool) -> tuple[Any, list[Any]]:
    head = {"id": "c", "model": case.model, "service_tier": case.tier or "default"}
    usage = counts and {"prompt_tokens": counts[0], "completion_tokens": counts[1]}
    finish = {"index": 0, "finish_reason": "length" if is_cut else "stop"}
    events: list[Any] = [{**head, "choices": [{"index": 0, "delta": {"content": text}}]}]
    events.append({**head, "choices": [{**finish, "delta": {}}]})
    if usage:
        events.append({**head, "choices": [], "usage": usage})
    return {**head, "choices": [{**finish, "message": {"content": text}}], "usage": usage}, [*events, "[DONE]"]


def _responses(case: BillingCase, text: str, counts: Counts, is_cut: bool) -> tuple[Any, list[Any]]:
    status = "incomplete" if is_cut else "completed"
    response = {
        "model": case.model,
        "status": status,
        "service_tier": case.tier or "default",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}],
        "usage": counts and {"input_tokens": counts[0], "output_tokens": counts[1]},
    }
    delta = {"type": "response.output_text.delta", "delta": text}
    return response, [delta, {"type": f"response.{status}", "response": response}]


def _messages(case: BillingCase, text: str, counts: Counts, is_cut: bool) -> tuple[Any, list[Any]]:
    usage = {"input_tokens": counts[0], "output_tokens": counts[1], "speed": case.tier or "standard"} if counts else {}
    stop = {"stop_reason": "max_tokens" if is_cut else "end_turn"}
    opening = {"model": case.model, "usage": usage and {**usage, "output_tokens": 1}}
    return {**opening, **stop, "content": [{"type": "text", "text": text}], "usage": usage}, [
        {"type": "message_start", "message": opening},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


_WRITERS: Final = {"chat": _chat, "responses": _responses, "messages": _messages}
_FAILURES: Final = (reknit.BudgetExceeded, openai.APITimeoutError, anthropic.APITimeoutError)


def play_billing_cases(seeds: Iterable[int]) -> Iterator[BillingCase]:
    """Play the case of each seed. Half of those with no parallel calls use the blocking clients."""
    integrations.install(GuardState(Settings()))
    provider = BillingProvider()
    clients = {}
    for retries in (0, 2):
        for kind in (openai.OpenAI, openai.AsyncOpenAI, anthropic.Anthropic, anthropic.AsyncAnthropic):
            is_async = kind.__name__.startswith("Async")
            transport = httpx2.MockTransport(provider.answer_later if is_async else provider.answer)
            http = (httpx2.AsyncClient if is_async else httpx2.Client)(transport=transport)
            client = kind(api_key="none", base_url="http://127.0.0.1", http_client=http, max_retries=retries)
            client._calculate_retry_timeout = lambda *args, **kwargs: 0.0
            clients["Anthropic" in kind.__name__, is_async, retries] = client

    async def play_all(cases: list[BillingCase]) -> None:
        await asyncio.gather(*(_play(case, clients) for case in cases))

    seeds = list(seeds)
    with asyncio.Runner() as runner:
        for start in range(0, len(seeds), _AT_ONCE):
            provider.cases = {str(seed): BillingCase(seed) for seed in seeds[start : start + _AT_ONCE]}
            runner.run(play_all(list(provider.cases.values())))
            yield from provider.cases.values()


async def _play(case: BillingCase, clients: dict[tuple[bool, bool, int], Any]) -> None:
    guard = GuardState(Settings())
    guard.standalone = True
    guard.emit = case.spans.append
    is_async = case.parallel > 1 or case.seed % 2 == 0
    client = clients[case.format == "messages", is_async, case.retries]

    async def call() -> None:
        with suppress(*_FAILURES):
            result = _create(case, client)
            result = await result if is_async else result
            parts = await _read(case, result, is_async) if case.stream else [result]
            if case.cap is None and not (case.stream and case.stops_reading):
                case.cut_answers_passed += "CUT" in repr(parts)
            if case.format == "chat" and case.stream and not case.asks_for_usage:
                case.usage_chunks_shown += sum(part.usage is not None for part in parts)

    with suppress(reknit.BudgetExceeded), Block("drawn", budget=case.budget, guard=guard) as run:
        for _ in range(8 if case.parallel == 1 else 2):
            if run._state.stop is None:
                await asyncio.gather(*(call() for _ in range(case.parallel)))


async def _read(case: BillingCase, stream: Any, is_async: bool) -> list[Any]:
    if not is_async:
        with stream:
            return [next(stream)] if case.stops_reading else list(stream)
    async with stream:
        return [await anext(stream)] if case.stops_reading else [part async for part in stream]


def _create(case: BillingCase, client: Any) -> Any:
    options: dict[str, Any] = {"model": case.model, "stream": case.stream, "extra_headers": {"case": str(case.seed)}}
    messages = [{"role": "user", "content": case.prompt}]
    if case.format == "messages":
        speed = {"speed": case.tier} if case.tier else {}
        return client.messages.create(**options, messages=messages, max_tokens=case.cap, extra_body=speed)
    if case.tier:
        options["service_tier"] = case.tier
    if case.format == "responses":
        return client.responses.create(**options, input=case.prompt, max_output_tokens=case.cap or openai.omit)
    if case.stream and case.asks_for_usage:
        options["stream_options"] = {"include_usage": True}
    return client.chat.completions.create(**options, messages=messages, max_completion_tokens=case.cap or openai.omit)
