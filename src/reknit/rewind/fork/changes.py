"""A change, made ready for one fork: its state in the graph's own types, and the rest as the guard's leases."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.config import get_config
from langgraph.graph.message import add_messages
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from reknit.cures.roll_back_prompt import RollBackPrompt
from reknit.cures.set_knob import SetKnob
from reknit.cures.switch_model import SwitchModel
from reknit.guard.runs import current
from reknit.protocol import graph_names
from reknit.protocol.leases import Lease
from reknit.rewind.errors import RewindError, not_found
from reknit.rewind.history.visits import Visit
from reknit.rewind.internals import state_keys
from reknit.rewind.records import Change


def keys_at(visit: Visit) -> list[str]:
    """The state keys that a fork before this visit may set."""
    sent = visit.input if visit.sent is not None else None
    return list(dict.fromkeys([*state_keys(visit.point.graph), *(sent if isinstance(sent, dict) else ())]))


def fitted_state(visit: Visit, state: Mapping[str, Any]) -> dict[str, Any]:
    """New values for the state, in the graph's own types. Raises RewindError for one that does not fit."""
    for key in state:
        if key not in keys_at(visit):
            raise not_found("state key", key, f"{visit.node} has", keys_at(visit))
    return {key: _fitted(visit, key, value) for key, value in state.items()}


def _fitted(visit: Visit, key: str, value: Any) -> Any:
    """Text is read as JSON where the key does not take text, since a command line has nothing else."""
    channel = visit.point.graph.channels.get(key)
    now = visit.point.state.get(key) if channel is not None else visit.input[key]
    kind = getattr(channel, "ValueType", Any)
    messages = isinstance(now, list) and bool(now) and isinstance(now[-1], BaseMessage)
    try:
        if messages or getattr(channel, "operator", None) is add_messages:
            return add_messages([], _parsed(value))
        if kind is Any:
            return value if isinstance(now, str) else _parsed(value)
        adapter = TypeAdapter(kind)
        if isinstance(value, str):
            with suppress(ValidationError):
                return adapter.validate_python(value, strict=True)
        return adapter.validate_python(_parsed(value))
    except PydanticUserError:  # a type that pydantic cannot check
        return value if isinstance(now, str) else _parsed(value)
    except (ValueError, NotImplementedError, KeyError) as error:
        why = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error).partition("\n")[0]
        raise RewindError(f"The state key {key!r} cannot take {str(value)[:80]!r}: {why}.") from None


def _parsed(value: Any) -> Any:
    with suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


class _Models(dict[str, str]):
    def __init__(self, change: Change) -> None:
        super().__init__(change.models)
        self._otherwise = change.model

    def get(self, asked: str, default: Any = None) -> Any:
        return super().get(asked, self._otherwise)


class ChangeLeases(Sequence[Lease]):
    """A lease for each part of a change, named for it. Given a node, they hold only while it is running."""

    def __init__(self, change: Change, node: str | None) -> None:
        parts: list[tuple[str, str, Mapping[str, Any]]] = []
        if change.model or change.models:
            parts.append(("the model", SwitchModel.name, {"models": _Models(change)}))
        for name, version in change.prompts.items():
            parts.append((f"the prompt {name}", RollBackPrompt.name, {"prompts": {name: version}}))
        for name, value in change.knobs.items():
            parts.append((f"the knob {name}", SetKnob.name, {"values": {name: value}}))
        self.all = [Lease(id=id, cure=cure, params=params, seconds_left=inf) for id, cure, params in parts]
        self.running = True  # the graph is, rather than the gate or the judge
        self._node = node

    def _held(self) -> list[Lease]:
        return self.all if self.running and (self._node is None or _place().startswith(f"{self._node}/")) else []

    def __len__(self) -> int:
        return len(self._held())

    def __iter__(self) -> Iterator[Lease]:
        return iter(self._held())

    def __getitem__(self, index: Any) -> Any:
        return self._held()[index]


def _place() -> str:
    """The node under way, as `outer/inner/`. The guard's frame, unlike LangGraph's, reaches a node's own threads."""
    frame = current.get()
    attributes = frame.span.attributes if frame else {}
    if graph_names.NODE in attributes:
        namespace = f"{attributes[graph_names.NAMESPACE]}|{attributes[graph_names.NODE]}"
    else:
        try:
            namespace = get_config()["configurable"]["checkpoint_ns"]
        except (RuntimeError, KeyError):
            return ""
    return "".join(f"{part.partition(':')[0]}/" for part in namespace.split("|") if part and not part.isdecimal())
