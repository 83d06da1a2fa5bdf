"""`reknit rewind`"""

import json
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer

from reknit.cli.common import AsJson, Url, fail

if TYPE_CHECKING:
    from reknit.config.graphs import Graph
    from reknit.rewind.records import Change

NOT_PASSED: Final = 3  # the exit status of a fork that did not pass, and of a search that found no fix


def _option(panel: str, metavar: str | None, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, **more)


_GRAPH = "The graph"
_CHANGE = "What to change (each may be repeated)"
_FORK = "Forks and searches"
Many = list[str] | None


def rewind(
    id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A run's, thread's or trace's. Without it, lists threads.")
    ] = None,
    step: Annotated[str | None, typer.Option(metavar="NODE[#N]", help="Show one step in full.")] = None,
    before: Annotated[str | None, typer.Option(metavar="NODE[#N]", help="Fork before this node or visit.")] = None,
    search: Annotated[bool, typer.Option("--search", help="Try each change alone, at each step.")] = False,
    reliability: Annotated[bool, typer.Option("--reliability", help="Show the table across runs.")] = False,
    gated: Annotated[bool, typer.Option("--gated", help="In that table, put each run to the gate.")] = False,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many threads to list or tabulate.")] = 100,
    graph: Annotated[str | None, _option(_GRAPH, "NAME", "A configured one, or module:name, or file.py:name.")] = None,
    checkpoints: Annotated[str | None, _option(_GRAPH, "WHERE", "A SQLite file or a postgresql:// address.")] = None,
    config: Annotated[Path | None, _option(_GRAPH, "FILE", "The configuration.", show_default="reknit.yaml")] = None,
    time_limit: Annotated[str | None, _option(_GRAPH, "TIME", "Such as 90s.", show_default="10m")] = None,
    state: Annotated[Many, _option(_CHANGE, "KEY=VALUE", "Replace a key of the state.", "--set")] = None,
    model: Annotated[Many, _option(_CHANGE, "[OLD=]NEW", "Send model calls to another model.")] = None,
    prompt: Annotated[Many, _option(_CHANGE, "NAME=VERSION", "Use another version of a reknit.prompt.")] = None,
    knob: Annotated[Many, _option(_CHANGE, "NAME=VALUE", "Set a reknit.knob.")] = None,
    only_node: Annotated[bool, _option(_FORK, None, "Change that node alone, not later ones.", "--only-node")] = False,
    gate: Annotated[str | None, _option(_FORK, "MODULE:NAME", "A function of the final state that decides.")] = None,
    gate_command: Annotated[str | None, _option(_FORK, "COMMAND", "Or a command; it gets REKNIT_STATE.")] = None,
    judge: Annotated[str | None, _option(_FORK, "MODULE:NAME", "A function that scores the final state.")] = None,
    allow: Annotated[Many, _option(_FORK, "TOOL", "Let this writing tool really run.")] = None,
    answer: Annotated[Many, _option(_FORK, "VALUE", "Answer the next approval that is asked.")] = None,
    max_usd: Annotated[float | None, _option(_FORK, "USD", "The cap on spending.", min=0, show_default="1")] = None,
    max_tokens: Annotated[int | None, _option(_FORK, "N", "A cap for models with no known price.", min=0)] = None,
    trials: Annotated[int, _option(_FORK, "N", "Trials of each change in a search.")] = 5,
    node: Annotated[Many, _option(_FORK, "NODE", "Search only this node's visits.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show a LangGraph run step by step, fork it with one decision changed, or search for the fix."""
    for option, value in (("--step", step), ("--before", before), *(("--model", one) for one in model or ())):
        if value is not None and not value.strip():  # as from a variable that is not set
            raise typer.BadParameter("it is empty.", param_hint=option)
    if search and not (state or model or prompt or knob):
        raise typer.BadParameter("say what to try, with --model, --prompt, --knob or --set.", param_hint="--search")
    modes = {"--step": step, "--before": before, "--search": search, "--reliability": reliability}
    if len(chosen := [name for name, given in modes.items() if given]) > 1:
        raise typer.BadParameter(f"give only one of {' and '.join(chosen)}.")
    if chosen and (id is None) != reliability:
        raise typer.BadParameter("it covers all runs, so give no id." if reliability else f"{chosen[0]} needs an id.")
    if (state or model or prompt or knob or allow or answer or only_node) and not (before or search):
        raise typer.BadParameter("say where to fork with --before NODE, or try every step with --search.")
    if gated and not reliability:
        raise typer.BadParameter("it goes with --reliability; a fork always asks the gate.", param_hint="--gated")
    if node and not search:
        raise typer.BadParameter("it narrows --search; to fork, use --before NODE.", param_hint="--node")

    from reknit.rewind.worker.process import WorkerProcess

    variables = {"REKNIT_URL": url} if url else {}
    with closing(WorkerProcess(variables)) as started:  # first, so that its imports and ours overlap
        from reknit.cli.views import rewind as rewind_view
        from reknit.rewind import OverHttp, Rewind, RewindError
        from reknit.rewind.records import Fork, Search

        changes = _changes(state or [], model or [], prompt or [], knob or [])
        given = {"checkpoints": checkpoints, "gate": gate, "gate_command": gate_command, "judge": judge}
        terms: dict[str, Any] = {"allow": allow or (), "answers": [*map(_value, answer or ())]}
        terms |= {"max_usd": max_usd, "max_tokens": max_tokens}
        found: Any
        try:
            settings = _settings(graph, config, {**given, "time_limit": time_limit})
            runs = Rewind.isolated(settings, telemetry=OverHttp(url), variables=variables, started=started)
            if reliability:
                found = runs.reliability(limit=limit, gate=bool(gated or gate or gate_command))
            elif id is None:
                found = runs.threads(limit=limit)
            elif search:
                found = runs.search(id, changes, trials=trials, nodes=node or (), **terms)
            elif before:
                found = runs.fork(id, before, _together(changes), only_node=only_node, **terms)
            else:
                found = runs.step(id, step) if step else runs.timeline(id)
        except RewindError as error:
            fail(error)
        rewind_view.show(found, as_json=as_json)
    passing = (True,) if settings.gate or settings.gate_command else (True, None)
    if isinstance(found, Fork) and (found.status != "finished" or found.verdict.passed not in passing):
        raise typer.Exit(NOT_PASSED)
    if isinstance(found, Search) and found.outcome != "fixed":
        raise typer.Exit(NOT_PASSED)


def _settings(name: str | None, file: Path | None, given: dict[str, str | None]) -> "Graph":
    """The configured graph with the command line's options over it, or else one from those options alone."""
    from pydantic import ValidationError

    from reknit.config.graphs import Graph
    from reknit.config.load import ConfigError, load_config
    from reknit.rewind.errors import not_found

    own: dict[str, Any] = {"graph": name}
    if name is None or not (":" in name or name.endswith(".py")):
        try:
            graphs = load_config(file).graphs
        except ConfigError as error:
            fail(error)
        if not graphs:
            fail("Name the graph: --graph module:name or --graph file.py:name, or under `graphs:` in reknit.yaml.")
        if name is None and len(graphs) > 1:
            fail(f"Say which graph, with --graph: {', '.join(graphs)}.")
        if name is not None and name not in graphs:
            raise not_found("graph", name, "The configuration has", graphs)
        own = graphs[name or next(iter(graphs))].model_dump(exclude_unset=True)
        if "time_limit" in own:
            own["time_limit"] = f"{own['time_limit']:f}s"
    options = {key: value for key, value in given.items() if value is not None}
    for key, value in options.items():  # a path that is typed starts here, not in the graph's folder
        if (key == "checkpoints" and "://" not in value) or (key in ("gate", "judge") and ".py:" in value):
            options[key] = str(Path(value).expanduser().absolute())
    for key, other in (("checkpoints", "checkpoints_env"), ("gate", "gate_command"), ("gate_command", "gate")):
        if key in options:
            own.pop(other, None)
    try:
        return Graph.model_validate(own | options)
    except ValidationError as error:
        first = error.errors()[0]
        hint = f"--{first['loc'][0]}".replace("_", "-") if first["loc"] else None
        raise typer.BadParameter(first["msg"].removeprefix("Value error, "), param_hint=hint) from None


def _changes(state: list[str], models: list[str], prompts: list[str], knobs: list[str]) -> list["Change"]:
    from reknit.rewind.records import Change

    def pair(option: str, text: str) -> dict[str, str]:
        name, mark, value = text.partition("=")
        if not (mark and name.strip()):
            raise typer.BadParameter(f"write NAME=VALUE, not {text!r}.", param_hint=option)
        return {name.strip(): value if option == "--set" else value.strip()}

    def scalar(text: str) -> Any:
        return value if isinstance(value := _value(text), bool | int | float | str) else text

    return [
        *(Change(models=pair("--model", one)) if "=" in one else Change(model=one.strip()) for one in models),
        *(Change(prompts=pair("--prompt", one)) for one in prompts),
        *(Change(knobs={name: scalar(value) for name, value in pair("--knob", one).items()}) for one in knobs),
        *(Change(state=pair("--set", one)) for one in state),
    ]


def _together(changes: list["Change"]) -> "Change":
    from reknit.rewind.records import Change

    everywhere = [change.model for change in changes if change.model]
    parts: dict[str, Any] = {}
    for part in ("state", "models", "prompts", "knobs"):
        pairs = [pair for change in changes for pair in getattr(change, part).items()]
        parts[part] = dict(pairs)
        if len(parts[part]) < len(pairs) or len(everywhere) > 1:
            raise typer.BadParameter("a fork takes one value for each thing; to try several, use --search.")
    return Change(model=next(iter(everywhere), None), **parts)


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    return text
