"""LangGraph, and so LangChain's `create_agent`: an invocation is a run, and each node a step of it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial, wraps
from types import ModuleType
from typing import Any, Final

from reknit.guard.active import active_guard
from reknit.guard.generators import bracket_async_generator, bracket_generator
from reknit.guard.limits.budgets import Tally
from reknit.guard.runs import Frame, current, open_frame
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.integrations.langgraph import PATCH
from reknit.integrations.patching import unless_refused
from reknit.integrations.steps import FrameworkStep, Invocation
from reknit.protocol import graph_names

_UNNAMED: Final = "LangGraph"


def patch(module: ModuleType) -> None:
    """Patch `langgraph.pregel.main`, and the modules beside it that run its nodes."""
    runner = sys.modules["langgraph.pregel._runner"]
    retry = sys.modules["langgraph.pregel._retry"]
    graph = module.Pregel
    loop = sys.modules["langgraph.pregel._loop"].PregelLoop
    changes = [  # all found before any is made
        (graph, "stream", _invocation(graph.stream, bracket_generator)),
        (graph, "astream", _invocation(graph.astream, bracket_async_generator)),
        (runner, "run_with_retry", _node(runner.run_with_retry)),
        (runner, "arun_with_retry", _async_node(runner.arun_with_retry)),
        (retry, "_should_retry_on", unless_refused(PATCH, retry._should_retry_on)),
        (loop, "_first", _followed_by(loop._first, _note_start)),
        (loop, "_suppress_interrupt", _followed_by(loop._suppress_interrupt, _note_end)),
    ]
    for owner, name, wrapper in changes:
        setattr(owner, name, wrapper)


def _invocation(stream: Callable[..., Any], bracket: Callable[..., Any]) -> Callable[..., Any]:
    """`invoke`, `batch` and `astream_events` all come through `stream` or `astream`."""

    @wraps(stream)
    def guarded(self: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
        if not PATCH.active():
            return stream(self, input, config, **kwargs)
        run = bracket(partial(_block, self, config), stream)
        return run(self, input, config, **kwargs)

    return guarded


def _block(graph: Any, config: Any) -> Invocation:
    name = _UNNAMED
    thread = None
    outer = open_frame()
    try:
        settings = {**(graph.config or {}), **(config or {})}
        name = text(settings.get("run_name") or graph.get_name())
        if name == _UNNAMED and len(graph.nodes) == 1:  # an `entrypoint` names only its node
            name = text(next(iter(graph.nodes)))
        for given in (graph.config or {}, config or {}):
            configured = given.get("configurable") or {}
            thread = configured.get("thread_id", thread)
            thread = given.get("thread_id", thread)
    except Exception as error:
        active_guard().fault("reading a graph's configuration", error)
    if outer is None:
        return Invocation(name, session=None if thread is None else text(thread))
    if name != _UNNAMED:
        return Invocation(name)
    return Invocation(name, agent=outer.span.name if isinstance(outer, _NodeFrame) else outer.agent)


def _followed_by(original: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
    @wraps(original)
    def noted(loop: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(loop, *args, **kwargs)
        frame = open_frame()
        if frame is not None and PATCH.active():
            try:
                note(frame, loop, *args)
            except Exception as error:
                active_guard().fault("reading a graph's checkpoints", error)
        return result

    return noted


def _note_start(frame: Frame, loop: Any) -> None:
    if loop.checkpointer is not None:
        configured = loop.config["configurable"]
        found = {
            graph_names.THREAD: text(configured.get("thread_id")),
            graph_names.NAMESPACE: text(configured.get("checkpoint_ns") or ""),
            graph_names.FIRST_CHECKPOINT: loop.checkpoint["id"],
        }
        frame.span.attributes.update(found)
        if not loop.is_nested and graph_names.THREAD not in frame.run.span.attributes:
            frame.run.span.attributes.update(found)


def _note_end(frame: Frame, loop: Any, kind: type | None, *_: object) -> None:
    spans = [frame.span]
    thread = frame.span.attributes.get(graph_names.THREAD)
    if not loop.is_nested and thread == frame.run.span.attributes.get(graph_names.THREAD):
        spans.append(frame.run.span)
    for span in spans:
        if thread is not None:
            span.attributes[graph_names.LAST_CHECKPOINT] = loop.checkpoint["id"]
        if kind is not None and any(base.__name__ == "GraphInterrupt" for base in kind.__mro__):
            span.attributes[graph_names.INTERRUPTED] = True
        else:
            span.attributes.pop(graph_names.INTERRUPTED, None)


def _node(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def run_node(task: Any, *args: Any, **kwargs: Any) -> Any:
        with _step(task):
            return run(task, *args, **kwargs)

    return run_node


def _async_node(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    async def run_node(task: Any, *args: Any, **kwargs: Any) -> Any:
        with _step(task):
            return await run(task, *args, **kwargs)

    return run_node


def _step(task: Any) -> AbstractContextManager[None]:
    outer = open_frame()
    if outer is not None and PATCH.active():
        try:
            if task.name != "__start__":
                return _Node(task, outer)
        except Exception as error:
            active_guard().fault("reading a graph's node", error)
    return nullcontext()


@dataclass(slots=True)
class _NodeFrame(Frame):
    input: Any


class _Node(FrameworkStep):
    def __init__(self, task: Any, outer: Frame) -> None:
        metadata = task.config["metadata"]
        configured = task.config["configurable"]
        namespace = configured["checkpoint_ns"].rpartition("|")[0]  # a task's own ends with its name and id
        own = {
            graph_names.NODE: text(task.name),
            graph_names.STEP: metadata["langgraph_step"],
            graph_names.NAMESPACE: text(namespace),
            graph_names.CHECKPOINT: configured["checkpoint_map"][namespace],
            graph_names.TASK: task.id,
        }
        self._input = task.input
        self._tally = Tally()
        span = LiveSpan(text(task.name), own)
        tallies = (*outer.tallies, self._tally)
        super().__init__(_NodeFrame(outer.run, span, outer.agent, tallies, outer.limits, task.input))

    def __enter__(self) -> None:
        # A graph that catches its errors could otherwise go round thousands of times.
        stop = self.frame.refusal()
        if stop is not None and not _calls_in(self._input):
            raise copy(stop)
        super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        attributes = self.frame.span.attributes
        attributes[graph_names.NODE_TOKENS] = self._tally.tokens
        if self._tally.priced:
            attributes[graph_names.NODE_COST] = self._tally.usd
        super().__exit__(kind, error, traceback)


def asked_for(tool: str) -> bool:
    """Whether the node under way is answering a model's call of the tool."""
    frame = current.get()
    return isinstance(frame, _NodeFrame) and any(call.get("name") == tool for call in _calls_in(frame.input))


def _calls_in(given: Any) -> Sequence[Mapping[str, Any]]:
    """The tool calls in a node's input that have no result yet."""
    if isinstance(given, dict):
        if given.get("type") == "tool_call":
            return [given]
        given = [given["tool_call"]] if "tool_call" in given else given.get("messages")
    elif not isinstance(given, list):
        given = getattr(given, "messages", None)
    if not isinstance(given, Sequence) or not given:
        return ()
    last = given[-1]
    if not isinstance(last, dict):
        return getattr(last, "tool_calls", None) or ()
    if last.get("type") == "tool_call":
        return given
    return last.get("tool_calls") or ()
