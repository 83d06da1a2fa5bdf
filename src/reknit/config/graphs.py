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
    """Where a LangGraph graph, its checkpoints and its gate are: an entry of `graphs` in the configuration.

    A reference is `module:name` or `file.py:name`.

    Args:
        graph: A reference to a compiled graph, its builder, or a function or context manager that gives either.
        checkpoints: A SQLite file or a postgresql:// address. Without it, the graph's own checkpointer is used.
        checkpoints_env: The variable that holds that address, in its place.
        folder: Where the graph runs, and where the paths here start.
        gate: A reference to a function that says whether a final state is right.
        gate_command: A command in its place, run without a shell. `REKNIT_STATE` names a JSON file of the state.
        judge: A reference to a function from the final state to a score, from 0 to 1.
        failed_if: A reference to a function that says whether a node's output reports a failure.
        allow: Writing tools that really run in a fork.
        context: LangGraph's run-time context, which no checkpoint holds.
        run_async: Whether to run it with `ainvoke`. By default, only if a node or the checkpointer is async.
        max_usd: The most that one fork or one search may spend. With no cap at all, it is `DEFAULT_USD`.
        max_tokens: The most tokens that one fork or one search may use.
        time_limit: How long one call may take before the subprocess is ended.

    Example:
        Rewind.isolated(Graph(graph="app.py:graph", checkpoints="runs.db", gate="app.py:is_right"))
    """

    graph: Reference
    checkpoints: str | None = None
    checkpoints_env: str | None = None
    folder: Path = Path()
    gate: Reference | None = None
    gate_command: Command | None = None
    judge: Reference | None = None
    failed_if: Reference | None = None
    allow: tuple[str, ...] = ()
    context: dict[str, Any] | None = None
    run_async: bool | None = None
    max_usd: float | None = Field(default=None, ge=0)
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
