"""The `graphs` section: the LangGraph graphs that can be rewound, by name."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Final, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from reknit.config.section import Section
from reknit.config.units import Duration

DEFAULT_USD: Final = 1.0


def _reference(text: str) -> str:
    if not re.fullmatch(r".+:[^\W\d][\w.]*", text.strip()):
        raise ValueError(f"{text!r} names nothing; write package.module:name or path/to/file.py:name")
    return text.strip()


def _words(command: object) -> object:
    return shlex.split(command) if isinstance(command, str) else command


Reference = Annotated[str, AfterValidator(_reference)]
Command = Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)]


class Graph(Section):
    """One entry of `graphs`: how to load a graph, judge its runs and limit its forks."""

    graph: Reference  # a compiled graph, its builder, or a function or context manager that gives either
    checkpoints: str | None = None  # a SQLite file or a postgresql:// address; without it, the graph's own
    checkpoints_env: str | None = None  # or the variable that holds it
    folder: Path = Path()  # where it runs, and where the paths here start
    gate: Reference | None = None  # a function of the final state
    gate_command: Command | None = None  # run without a shell; REKNIT_STATE names a JSON file of the final state
    judge: Reference | None = None  # a function from the final state to a score, from 0 to 1
    failed_if: Reference | None = None  # a function that says whether a node's output reports a failure
    allow: tuple[str, ...] = ()  # writing tools that really run in a fork
    context: dict[str, Any] | None = None  # LangGraph's runtime context, which no checkpoint holds
    run_async: bool | None = None  # without it, only if a node or the checkpointer is async
    max_usd: float | None = Field(default=None, ge=0)  # for one fork or one search; with no cap at all, DEFAULT_USD
    max_tokens: int | None = Field(default=None, ge=0)
    time_limit: Duration = 600.0

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for one, other in (("checkpoints", "checkpoints_env"), ("gate", "gate_command")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"give {one} or {other}, not both")
        return self


def usd_cap(usd: float | None, tokens: int | None) -> float | None:
    """A fork's cap in dollars, which is the default if there is no cap at all."""
    return DEFAULT_USD if usd is None and tokens is None else usd


def anchored(graphs: Mapping[str, Graph], folder: Path) -> dict[str, Graph]:
    """The graphs, with each one's folder counted from that of the configuration file."""
    return {
        name: graph.model_copy(update={"folder": (folder / graph.folder.expanduser()).resolve()})
        for name, graph in graphs.items()
    }
