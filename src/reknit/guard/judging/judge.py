"""`reknit.judge`: a sampled groundedness score, asked for off the request path."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import time_ns
from typing import Any, Final

from reknit.common import background
from reknit.common.background import Worker
from reknit.formats.chat import CHAT
from reknit.formats.prices import listed_price
from reknit.guard import handle, outcomes, state
from reknit.guard.active import active_guard
from reknit.guard.judging import grounding
from reknit.guard.runs import RunState, open_frame
from reknit.guard.telemetry.flushing import POLL_SECONDS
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
    run: handle.Run | None = None,
) -> bool:
    """Have a model score, from 0 to 1, how well the sources support the answer. Says whether this run was picked.

    It returns at once. The texts go to the model's endpoint and nowhere else.

    Args:
        answer: The text that the agent gave.
        sources: What it should rest on: a text, or several texts or documents.
        model: The judging model.
        question: What was asked, if that helps to read the answer.
        share: The share of runs that are judged. A rollout that was started with `--judge` raises it.
        name: The score's name.
        base_url: Any OpenAI-compatible endpoint. Without it, OPENAI_BASE_URL and OPENAI_API_KEY are used.
        api_key: That endpoint's key.
        run: The run to score, if it is not the one under way.

    Example:
        reknit.judge(answer, documents, model="gpt-4o-mini", share=0.1)
    """
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
        raise ValueError(f"share is the share of runs to judge, from 0 to 1, not {share!r}")
    if not isinstance(answer, str | None):
        raise TypeError(f"the answer to judge is its text, not a {type(answer).__name__}")
    if not isinstance(sources, Iterable):
        raise TypeError(f"the sources are a text or a list of texts, not a {type(sources).__name__}")
    if base_url is not None and not str(base_url).startswith(("http://", "https://")):
        raise ValueError(f"base_url must be an address such as {_OPENAI}")
    if run is not None:
        judged: RunState | None = handle.state_of(run)
    else:
        frame = open_frame()
        judged = frame.run if frame else None
    guard = judged.guard if judged and judged.guard.standalone else active_guard()
    if not guard.on or state.stand_in is not None:
        return False
    if judged is None:
        guard.warn("reknit.judge was called outside any run, so nothing was judged; call it inside one, or pass run=")
        return False
    picked_by = "code" if held_out(f"judge {name}", judged.id, share) else names.ROLLOUT
    if guard.acts:
        share = max([share, *(lease.judge_share for lease in guard.leases.current())])
    if not answer or not held_out(f"judge {name}", judged.id, share):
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
    request = _Request(judged, text(name), text(model), str(base_url), api_key, answer, texts, asked, picked_by)
    return _pool_of(guard).offer(request)


@dataclass(frozen=True, slots=True)
class _Request:
    run: RunState
    name: str
    model: str
    url: str
    key: str | None = field(repr=False)
    answer: str
    sources: list[str]
    question: str | None
    picked_by: str


class _JudgePool:
    def __init__(self) -> None:
        self._requests: deque[_Request] = deque()
        self._client: Any = None
        self._lock = threading.Lock()
        self.workers = [Worker("judge", self._drain, 5.0) for _ in range(_AT_ONCE)]
        for worker in self.workers:
            worker.start()

    def offer(self, request: _Request) -> bool:
        if len(self._requests) >= BACKLOG:
            request.run.guard.warn("the judge cannot keep up, so some answers are not judged; lower its share")
            return False
        self._requests.append(request)
        for worker in self.workers:
            worker.wake()
        return True

    def is_busy(self) -> bool:
        return bool(self._requests) or any(worker.busy_for for worker in self.workers)

    def _drain(self) -> None:
        while True:
            try:
                request = self._requests.popleft()
            except IndexError:
                return
            run = request.run
            span = LiveSpan(f"score {request.name}", {**run.stamps, names.JUDGE_MODEL: request.model}, run.span)
            try:
                _read(request, self._ask(request), span)
            except Exception as error:
                outcomes.record(span, error, content=False)
            if span.error is not None:
                run.guard.warn(f"the judge {request.model} gave no score ({span.error})")
            span.ended = time_ns()
            run.guard.emit(span)

    def _ask(self, request: _Request) -> Any:
        """Not through `openai`: no budget, cure or instrumentor may take this for one of the agent's calls."""
        with self._lock:
            if self._client is None:
                import httpx2  # late: `import reknit` must stay quick

                self._client = httpx2.Client(timeout=_TIMEOUT)
        whole = partial(text, limit=LONGEST)
        messages = grounding.messages(
            whole(request.answer), [*map(whole, request.sources)], whole(request.question or "")
        )
        response = self._client.post(
            f"{request.url.rstrip('/')}/chat/completions",
            json={"model": request.model, "messages": messages},
            headers={"Authorization": f"Bearer {request.key}"} if request.key else {},
        )
        return response.raise_for_status().json()


def _read(request: _Request, reply: Any, span: LiveSpan) -> None:
    if usage := CHAT.read_usage(reply.get("usage")):
        span.attributes |= {names.JUDGE_INPUT_TOKENS: usage.input, names.JUDGE_OUTPUT_TOKENS: usage.output}
        if price := request.run.guard.settings.prices.get(request.model) or listed_price(
            request.model, "openai", request.url
        ):
            span.attributes[names.JUDGE_COST] = price.of(usage)
    if (value := grounding.score_in(reply["choices"][0]["message"]["content"])) is None:
        outcomes.mark_failed(span, "no_grade", "its reply holds no grade")
    else:
        span.attributes |= {names.KIND: names.SCORE, names.SCORE_NAME: request.name, names.SCORE_VALUE: value}
        span.attributes[names.JUDGE_PICKED_BY] = request.picked_by


# By process too, since a forked child has none of its parent's threads.
_pools: dict[tuple[int, state.GuardState], _JudgePool] = {}


def _pool_of(guard: state.GuardState) -> _JudgePool:
    key = (os.getpid(), guard)
    with guard.lock:
        if key not in _pools:
            _pools[key] = _JudgePool()
        return _pools[key]


def has_judged(guard: state.GuardState) -> bool:
    """Whether any of the guard's runs has been picked for judging."""
    return (os.getpid(), guard) in _pools


def wait(guard: state.GuardState, deadline: float) -> bool:
    """Wait for the guard's scores that are still to come. False if `time.monotonic` reaches the deadline first."""
    pool = _pools.get((os.getpid(), guard))
    while pool is not None and pool.is_busy():
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def finish(guards: Iterable[state.GuardState]) -> None:
    """Wait a while for the scores that these guards have still to get."""
    pools = [_pools.pop((os.getpid(), guard), None) for guard in guards]
    background.finish(worker for pool in pools if pool for worker in pool.workers)
