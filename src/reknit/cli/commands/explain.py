"""`reknit explain`"""

from pathlib import Path
from typing import Annotated, Final

import typer

from reknit.cli.common import AsJson, Url, connected, fail, print_record
from reknit.cli.files import FileFormat, read_files
from reknit.common.figures import counted
from reknit.explain.facts import DEFAULT_TOKENS, Explanation

_HEADINGS: Final = {
    "error": "What went wrong",
    "cause": "Cause",
    "cure": "Cures",
    "repeat": "Repeats",
    "time": "Time",
    "cost": "Cost",
    "log": "Logs",
}


def explain(
    id: Annotated[str, typer.Argument(metavar="RUN|TRACE|INCIDENT", help="Its id.")],
    file: Annotated[
        list[Path] | None, typer.Option("--file", metavar="FILE", help="Read it from these, and need no server.")
    ] = None,
    format: FileFormat = None,
    tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="Drop the least useful facts to fit.")
    ] = DEFAULT_TOKENS,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Say where a run's error began and its time and money went, or what sets an incident's bad runs apart."""
    if file:
        found = _from_files(id.strip().lower().removeprefix("0x"), file, format, tokens)
    else:
        with connected(url) as api:
            found = api.explain(id, tokens=tokens)
    if as_json:
        print_record(found)
    else:
        _show(found)


def _from_files(prefix: str, files: list[Path], format: str | None, tokens: int) -> Explanation:
    from reknit.evidence.dialects import translate
    from reknit.evidence.protocol import RunDetail
    from reknit.evidence.totals import assemble
    from reknit.explain.run import explain_run
    from reknit.protocol.records import Log, Span

    spans: list[Span] = []
    logs: list[Log] = []
    for record in read_files(files, format):
        if isinstance(record, Log):
            logs.append(record)
        elif record.run_id.startswith(prefix) or record.trace_id.startswith(prefix):
            spans.append(translate(record))
    runs = assemble(spans)
    runs = [one for one in runs if one[0].id == prefix] or runs
    if len(runs) != 1:
        fail(f"{counted(len(runs), 'run')} in {', '.join(map(str, files))} match {prefix!r}. `reknit scan` lists them.")
    run, own = runs[0]
    detail = RunDetail(run=run, spans=tuple(own), logs=tuple(log for log in logs if log.trace_id == run.trace_id))
    return explain_run(detail).within(tokens)


def _show(found: Explanation) -> None:
    from reknit.cli.views.screen import Screen, text

    screen = Screen()
    topic = "summary"
    for fact in found.facts:
        if fact.topic not in (topic, "summary"):
            topic = fact.topic
            screen.heading(_HEADINGS[topic])
        for line in fact.text.splitlines():
            screen.line(line)
    if found.dropped:
        screen.line(text(f"Left out {counted(found.dropped, 'fact')}; a larger --tokens shows more.", "dim"))
