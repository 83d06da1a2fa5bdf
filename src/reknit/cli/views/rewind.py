"""Timelines, forks, searches and the reliability table, for people."""

import json
from collections.abc import Callable, Iterable, Sequence
from difflib import unified_diff
from typing import Any, Final

from pydantic import TypeAdapter
from rich.text import Text

from reknit.cli.common import print_json
from reknit.cli.views.screen import Screen, ago, share, short, text
from reknit.common.figures import dollars, elapsed, number, percent
from reknit.rewind.records import (
    Difference,
    Fork,
    NodeUsage,
    Reliability,
    Search,
    Thread,
    Timeline,
    TimelineStep,
    Trials,
    Verdict,
)

_COLOURS: Final = {"ok": "green", "finished": "green", "error": "red", "fix": "green", "fails": "red"}
_RELATIONS: Final = {"only_original": "not in the fork", "only_fork": "new", "different": "differs"}


def show(found: Timeline | TimelineStep | Fork | Search | Reliability | list[Thread], *, as_json: bool = False) -> None:
    """Print any result of a rewind, for people or as JSON."""
    if as_json:
        kind = list[Thread] if isinstance(found, list) else type(found)
        print_json(TypeAdapter[Any](kind).dump_python(found, mode="json"))
        return
    screen = Screen()
    match found:
        case Timeline():
            _timeline(screen, found)
        case TimelineStep():
            _step(screen, found)
        case Fork():
            _fork(screen, found)
        case Search():
            _search(screen, found)
        case Reliability():
            _reliability(screen, found)
        case []:
            screen.line("The checkpointer holds no threads. If the graph's own is in memory, give --checkpoints.")
        case _:
            screen.table(["THREAD", "LATEST INPUT"], [(one.id, ago(one.started_at)) for one in found])


def _timeline(screen: Screen, timeline: Timeline) -> None:
    screen.line(text(f"Thread {timeline.thread_id}", "bold"), "  ", _state(timeline.status))
    known = [("fork of", timeline.fork_of), ("run", timeline.run_id), ("trace", timeline.trace_id)]
    screen.notes([*(row for row in known if row[1]), ("in all", _spent(timeline.usage))])
    screen.line()
    screen.table(
        ["STEP", "STATUS", "MODEL?", ">TOKENS", ">COST", ">TIME", "CHANGED"],
        [
            (step.id, _state(step.status), ", ".join(step.models) or None, *_figures(step.usage), _change_summary(step))
            for step in timeline.steps
        ],
    )
    _remarks(screen, timeline.notes)


def _step(screen: Screen, step: TimelineStep) -> None:
    screen.line(
        text(step.id, "bold"), "  ", _state(step.status), "  ", _spent(step.usage), "  ", ", ".join(step.models)
    )
    for title, value in (("Input", step.input), ("Output", step.output), ("Asked", step.asks), ("Error", step.error)):
        if value or title == "Input":
            screen.heading(title)
            _block(screen, _as_text(value))
    screen.heading("Change in state")
    _differences(screen, step.changes)


def _fork(screen: Screen, fork: Fork) -> None:
    comparison = fork.comparison
    steps = [{step.id: step for step in run.steps} for run in (fork.original, fork.fork)]
    screen.line(text(f"Fork of {fork.original.thread_id} before {fork.before}", "bold"), f": {fork.change}")
    screen.notes([("thread", fork.fork.thread_id), ("trace", fork.fork.trace_id)])
    screen.line()
    rows = []
    for pair in comparison.pairs:
        sides = [_side(known.get(id or "")) for known, id in zip(steps, (pair.original, pair.fork), strict=True)]
        relation = _RELATIONS.get(pair.relation, pair.relation)
        if comparison.diverges_at == (pair.original or pair.fork):
            relation = "diverges here"
        rows.append((*sides[0], *sides[1], text(relation, "dim" if pair.relation in ("kept", "same") else "yellow")))
    columns = ["MODEL?", ">COST?", ">TIME?"]
    screen.table(["ORIGINAL", *columns, "FORK", *columns, ""], rows)

    screen.heading("From the fork point on")
    screen.table(["", ">ORIGINAL", ">FORK", ">CHANGE"], _totals(comparison.original, comparison.fork))
    screen.heading("Change in the final state")
    _differences(screen, comparison.state)
    if fork.writes:
        screen.heading("Writing tools")
        screen.table(
            ["TOOL", "", "ARGUMENTS"], [(one.tool, one.handling, _short(one.arguments)) for one in fork.writes]
        )
    for title, verdict in (("Original", fork.original_verdict), ("Fork", fork.verdict)):
        screen.line()
        judged = "" if verdict.score is None else f"  (the judge gives {verdict.score:.2f}, which decides nothing)"
        screen.line(text(f"{title}: ", "bold"), _verdict(verdict), judged)
        _block(screen, verdict.output)
    _remarks(screen, dict.fromkeys((*fork.original.notes, *fork.notes)))


def _side(step: TimelineStep | None) -> tuple[object, ...]:
    if step is None:
        return "", "", "", ""
    label = step.id if step.status == "ok" else f"{step.id} ({step.status})"
    return label, ", ".join(step.models) or None, *_figures(step.usage)[1:]


def _totals(original: NodeUsage, fork: NodeUsage) -> list[tuple[str | None, ...]]:
    def row(label: str, name: str, said: Callable[[Any], str]) -> tuple[str | None, ...]:
        old = getattr(original, name)
        new = getattr(fork, name)
        change = None
        if old is not None and new is not None:
            sign = "-" if new < old else "+"
            change = sign + said(abs(new - old))
        return label, *("unknown" if value is None else said(value) for value in (old, new)), change

    return [row("tokens", "tokens", number), row("cost", "cost_usd", dollars), row("time", "seconds", elapsed)]


def _search(screen: Screen, search: Search) -> None:
    def row(trials: Trials, before: str) -> tuple[object, ...]:
        luck = None if trials.chance is None else f"{trials.chance:.2g}"
        count = f"{trials.passed}/{trials.trials}"
        return before, trials.label, count, _state(trials.finding), luck, dollars(trials.usage.cost_usd)

    rows = [row(search.replay, "the start"), *(row(trials, trials.before) for trials in search.tried)]
    screen.table(["BEFORE", "CHANGE", ">PASSED", "FINDING", ">BY LUCK?", ">COST A TRIAL"], rows)
    screen.line()
    screen.line(text(search.summary.partition("\n")[0], "bold"))
    _block(screen, search.summary.partition("\n")[2])
    if best := search.cheapest:
        screen.line(f"The cheapest change that passes: {best.label}, at {dollars(best.usage.cost_usd)} a trial.")
    screen.line(f"The search made {search.usage.model_calls or 0:,} model calls: {_spent(search.usage)}.")
    _remarks(screen, search.notes)


def _reliability(screen: Screen, table: Reliability) -> None:
    judged = table.passed + table.failed
    low, high = table.interval
    if table.pass_rate is None:
        screen.line("No run has ended yet.")
    else:
        headline = f"{table.passed} of {judged} runs passed: {share(table.pass_rate)}"
        screen.line(text(headline, "bold"), f" (95% interval {percent(low)} to {percent(high)})")
        screen.line()
        rows: list[Sequence[object]] = [
            (
                node.node,
                node.visits,
                share(node.pass_rate),
                text(node.surfaced, "red") if node.surfaced else None,
                None if node.mean_tokens is None else number(node.mean_tokens),
                dollars(node.mean_cost_usd),
                *(None if seconds is None else elapsed(seconds) for seconds in (node.median_seconds, node.p95_seconds)),
            )
            for node in table.nodes
        ]
        if table.surfaced_at_end:
            rows.append(("(at the end)", None, None, text(table.surfaced_at_end, "red"), None, None, None, None))
        screen.table(["NODE", ">VISITS", ">PASS", ">FAILURES SURFACE", ">TOKENS?", ">COST", ">MEDIAN", ">P95"], rows)
    if failed := [run.thread_id for run in table.runs if run.passed is False]:
        screen.line()
        screen.line("Latest failures: ", ", ".join(list(dict.fromkeys(failed))[:5]))
    _remarks(screen, table.notes)


def _differences(screen: Screen, differences: Sequence[Difference]) -> None:
    if not differences:
        screen.line("  none")
    for one in differences:
        screen.line(f"  {one.key} ", text(f"({one.kind})", "dim"))
        before = _as_text(one.before).splitlines() if one.kind in ("changed", "removed") else []
        after = _as_text(one.after).splitlines() if one.kind != "removed" else []
        lines = [line for line in list(unified_diff(before, after, n=1, lineterm=""))[2:] if not line.startswith("@@")]
        for line in lines[:40]:
            screen.line("    ", text(line, {"+": "green", "-": "red"}.get(line[:1], "dim")))
        if len(lines) > 40:
            screen.line(text(f"    and {len(lines) - 40:,} more lines, which --json has", "dim"))


def _block(screen: Screen, words: str) -> None:
    for line in words.expandtabs().splitlines():
        screen.line("  ", line)


def _remarks(screen: Screen, notes: Iterable[str]) -> None:
    for note in notes:
        screen.line()
        screen.line(text(note, "dim"))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _short(value: Any, width: int = 70) -> str:
    words = " ".join((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).split())
    return short(words, width)


def _change_summary(step: TimelineStep) -> str | None:
    if step.status in ("error", "paused") and (said := step.error or next(iter(step.asks), None)):
        return _short(said)
    width = max(70 // max(len(step.changes), 1), 20)
    changes = (f"{one.key} {'+' if one.kind == 'appended' else '='} {_short(one.after, width)}" for one in step.changes)
    return _short("; ".join(changes), 90) or None


def _figures(usage: NodeUsage) -> tuple[str | None, str | None, str | None]:
    return (
        f"{usage.tokens:,}" if usage.tokens else None,
        dollars(usage.cost_usd) if usage.tokens or usage.cost_usd else None,
        None if usage.seconds is None else elapsed(usage.seconds),
    )


def _spent(usage: NodeUsage) -> str:
    tokens = "tokens unknown" if usage.tokens is None else f"{usage.tokens:,} tokens"
    cost = "cost unknown" if usage.cost_usd is None else dollars(usage.cost_usd)
    if usage.seconds is None:
        return f"{tokens}, {cost}"
    return f"{tokens}, {cost}, {elapsed(usage.seconds)}"


def _state(word: str) -> Text:
    return text(word.replace("_", " "), _COLOURS.get(word, "yellow"))


def _verdict(verdict: Verdict) -> Text:
    if verdict.passed is None:
        return text("no verdict", "bold yellow")
    return text("PASS", "bold green") if verdict.passed else text("FAIL", "bold red")
