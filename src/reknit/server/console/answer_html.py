"""A chat's answer as HTML. Its Markdown gives emphasis, code, lists and tables; only ids that tools gave are links."""

import re
from collections.abc import Sequence
from typing import Any, Final
from urllib.parse import urlencode

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

from reknit.explain.toolbox import ids_in
from reknit.replies import Answer

MOST_NEARBY: Final = 12
_ID: Final = re.compile(r"\b([0-9a-f]{6,})\b", re.IGNORECASE)


def answer_html(answer: Answer) -> Markup:
    """The answer's text for a page. The plain summary is telemetry's words, and so is not read as Markdown."""
    links = _links(answer)
    if answer.model is None:
        return Markup("").join(Markup("<p>{}</p>").format(_linked(line, links)) for line in answer.text.splitlines())
    return Markup(_MARKDOWN.render(answer.text, {"links": links}))


def _links(answer: Answer) -> dict[str, str]:
    """A span's id alone cannot be looked up, so each link names the runs and incidents that the tools read."""
    asked = ids_in(" ".join(tool.arguments for tool in answer.tools))
    nearby = list(dict.fromkeys([*asked, *answer.traces, *answer.cited]))[:MOST_NEARBY]
    return {id: f"/open/{id}?{urlencode({'near': nearby}, doseq=True)}" for id in answer.cited}


def _linked(text: str, links: dict[str, str]) -> Markup:
    parts = []
    for index, part in enumerate(_ID.split(text)):
        address = index % 2 and next((links[id] for id in links if id.startswith(part.lower())), None)
        parts.append(Markup('<a href="{}">{}</a>').format(address, part) if address else escape(part))
    return Markup("").join(parts)


def _text(_: object, tokens: Sequence[Token], index: int, options: object, env: dict[str, Any]) -> str:
    return str(_linked(tokens[index].content, env["links"]))


def _code(_: object, tokens: Sequence[Token], index: int, options: object, env: dict[str, Any]) -> str:
    return f"<code>{_linked(tokens[index].content, env['links'])}</code>"


def _heading(_: object, tokens: Sequence[Token], index: int, options: object, env: dict[str, Any]) -> str:
    """An answer is no section of the page, so its headings are only bold."""
    return "<p><strong>" if tokens[index].nesting == 1 else "</strong></p>"


# Telemetry can steer a model, so it gets no HTML, and no link or image that could carry data away.
_MARKDOWN: Final = MarkdownIt("zero", {"breaks": True}).enable(
    ["backticks", "blockquote", "emphasis", "escape", "fence", "heading", "hr", "list", "newline", "table"]
)
_MARKDOWN.add_render_rule("text", _text)
_MARKDOWN.add_render_rule("code_inline", _code)
_MARKDOWN.add_render_rule("heading_open", _heading)
_MARKDOWN.add_render_rule("heading_close", _heading)
