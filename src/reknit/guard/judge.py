"""`reknit.judge`: a sampled groundedness score, asked for off the request path."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import time_ns
from typing import Any, Final

from reknit.common import background
from reknit.common.background import Worker
from reknit.formats import wire
from reknit.formats.prices import listed_price
from reknit.guard import grounding, outcomes, state
from reknit.guard.runs import Run, open_frame
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.protocol import names
from reknit.protocol.leases import held_out

BACKLOG: Final = 200  # answers
LONGEST: Final = 200_000  # characters of an answer with its sources
_AT_ONCE: Final = 4
_TIMEOUT: Final = 60.0
_OPENAI: Final = "https://api.openai.com/v1"


def judge(
    answer: str,
    sources: str | Iterable[object],
    *,
    model: str,
    question: str | None = None,
    share: float = 0.1,
    name: str = "groundedness",
    base_url: str | None = None,
    api_key: str | None = None,
    run: Run | None = None,
) -> bool:
    """Have a model score, from 0 to 1, how well the sources support the answer. Says whether this run was picked.

    It returns at once. The texts go to the model's endpoint and nowhere else.

    share: of runs that are judged.
    base_url, api_key: of any OpenAI-compatible endpoint. Without `base_url`, OPENAI_BASE_URL and OPENAI_API_KEY.
    run: the run to score, if it is not the one under way.
    """
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
        raise ValueError(f"share is the share of runs to judge, from 0 to 1, not {share!r}")
    if not isinstance(answer, str | None):
        raise TypeError(f"the answer to judge is its text, not a {type(answer).__name__}")
    if not isinstance(sources, Iterable):
        raise TypeError(f"the sources are a text or a list of texts, not a {type(sources).__name__}")
    if base_url is not None and not str(base_url).startswith(("http://", "https://")):
        raise ValueError(f"base_url must be an address such as {_OPENAI}")
    guard = state.guard
    if not guard.on or state.stand_in is not None:
        return False
    if run is None and (frame := open_frame()) is not None:
        run = frame.run
    if run is None:
        guard.warn("reknit.judge was called outside any run, so nothing was judged; call it inside one, or pass run=")
        return False
    if not answer or not held_out(f"judge {name}", run.id, share):
        return False
    given = [sources] if isinstance(sources, str | Mapping) or hasattr(sources, "page_content") else sources
    texts = [str(getattr(source, "page_content", source)) for source in given]
    asked = None if question is None else str(question)
    if sum(map(len, (answer, asked or "", *texts))) > LONGEST:  # a cut source would make a true answer look invented
        guard.warn(f"an answer and its sources of over {LONGEST:,} characters were not judged")
        return False
    if base_url is None:  # a key from the environment goes only to the endpoint that it is meant for
        base_url = os.environ.get("OPENAI_BASE_URL") or _OPENAI
        api_key = api_key or os.environ.get("OPENAI_API_KEY")
    return _bench().offer(_Case(run, text(name), text(model), str(base_url), api_key, answer, texts, asked))


@dataclass(frozen=True, slots=True)
class _Case:
    run: Run
    name: str
    model: str
    url: str
    key: str | None = field(repr=False)
    answer: str
    sources: list[str]
    question: str | None


class _Bench:
    def __init__(self) -> None:
        self._cases: deque[_Case] = deque()
        self._client: Any = None
        self._lock = threading.Lock()
        self.workers = [Worker("judge", self._drain, 5.0) for _ in range(_AT_ONCE)]
        for worker in self.workers:
            worker.start()

    def offer(self, case: _Case) -> bool:
        if len(self._cases) >= BACKLOG:
            case.run.guard.warn("the judge cannot keep up, so some answers are not judged; lower its share")
            return False
        self._cases.append(case)
        for worker in self.workers:
            worker.wake()
        return True

    def _drain(self) -> None:
        while True:
            try:
                case = self._cases.popleft()
            except IndexError:
                return
            run = case.run
            span = LiveSpan(f"score {case.name}", {**run.stamps, grounding.JUDGE_MODEL: case.model}, run.span)
            try:
                _read(case, self._ask(case), span)
            except Exception as error:
                outcomes.record(span, error, content=False)
            if span.error is not None:
                run.guard.warn(f"the judge {case.model} gave no score ({span.error})")
            span.ended = time_ns()
            run.guard.emit(span)

    def _ask(self, case: _Case) -> Any:
        """Not through `openai`: no budget, cure or instrumentor may take this for one of the agent's calls."""
        with self._lock:
            if self._client is None:
                import httpx2  # late: `import reknit` must stay quick

                self._client = httpx2.Client(timeout=_TIMEOUT)
        whole = partial(text, limit=LONGEST)
        messages = grounding.messages(whole(case.answer), [*map(whole, case.sources)], whole(case.question or ""))
        response = self._client.post(
            f"{case.url.rstrip('/')}/chat/completions",
            json={"model": case.model, "messages": messages},
            headers={"Authorization": f"Bearer {case.key}"} if case.key else {},
        )
        return response.raise_for_status().json()


def _read(case: _Case, reply: Any, span: LiveSpan) -> None:
    if usage := wire.read_usage("chat", reply.get("usage")):
        span.attributes |= {grounding.JUDGE_INPUT_TOKENS: usage.input, grounding.JUDGE_OUTPUT_TOKENS: usage.output}
        if price := case.run.guard.settings.prices.get(case.model) or listed_price(case.model, "openai", case.url):
            span.attributes[grounding.JUDGE_COST] = price.of(usage)
    if (value := grounding.score_in(reply["choices"][0]["message"]["content"])) is None:
        outcomes.mark_failed(span, "no_grade", "its reply holds no grade")
    else:
        span.attributes |= {names.KIND: names.SCORE, names.SCORE_NAME: case.name, names.SCORE_VALUE: value}


_benches: dict[int, _Bench] = {}  # by process, since a forked child has none of its parent's threads


def _bench() -> _Bench:
    with state.guard.lock:
        return _benches.get(os.getpid()) or _benches.setdefault(os.getpid(), _Bench())


def finish() -> None:
    """Wait a while for the scores that are still to come."""
    if bench := _benches.pop(os.getpid(), None):
        background.finish(bench.workers)
