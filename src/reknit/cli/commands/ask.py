"""`reknit ask`"""

import sys
from typing import TYPE_CHECKING, Annotated, Final

import typer

from reknit.cli.common import AsJson, Url, connected, fail, print_record

if TYPE_CHECKING:
    from reknit.replies import Answer

_REMEMBERED: Final = 10  # turns


def ask(
    question: Annotated[list[str] | None, typer.Argument(metavar="[QUESTION]", help="Leave it out to chat.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Ask about incidents and runs. Without a model, it gives the plain summary of recent incidents."""
    if as_json and not question:
        fail('--json needs a question, as in: reknit ask --json "what just happened?"')
    with connected(url) as api:
        if question:
            answer = api.ask(" ".join(question))
            if as_json:
                print_record(answer)
            else:
                _show(answer)
            return
        history: list[tuple[str, str]] = []
        while asked := _next_question():
            answer = api.ask(asked, history[-_REMEMBERED:])
            _show(answer)
            typer.echo()
            history.append((asked, answer.text))


def _next_question() -> str | None:
    while True:
        try:
            asked = input("ask (or exit)> " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            return None
        if asked:
            return None if asked.lower() in ("exit", "quit") else asked


def _show(answer: "Answer") -> None:
    from reknit.cli.views.screen import Screen, text

    screen = Screen()
    for notice in answer.notices:
        screen.line(text(notice, "yellow"))
    for line in answer.text.splitlines():
        screen.line(line)
    if answer.unverified:
        screen.line(text(f"No tool returned these, so check them: {', '.join(answer.unverified)}", "yellow"))
    if answer.model:
        tools = [f"{tool.name} (failed)" if tool.failed else tool.name for tool in answer.tools]
        screen.line(text(f"Model: {answer.model}. Tools: {', '.join(tools) or 'none'}.", "dim"))
        for title, ids in (("Cited", answer.cited), ("Traces", answer.traces)):
            if ids:
                screen.line(text(f"{title}: {', '.join(ids)}", "dim"))
