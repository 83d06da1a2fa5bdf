"""The manual as Markdown's own parser sees it, and the `reknit` command as its own parser does."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import typer.main
from markdown_it import MarkdownIt

from reknit.cli import app

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md"))]
# Their frameworks are in another environment, where tests/frameworks/separate/test_pages.py follows them.
SEPARATE_PAGES = [
    f"docs/frameworks/{name}.md" for name in ("crewai", "google-adk", "strands", "smolagents", "llama-index")
]
SHELL = ("sh", "console")
COMMAND = typer.main.get_command(app)


@dataclass(frozen=True)
class Block:
    page: str
    line: int  # of its opening fence
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def commands(self):
        """Without comments. A `console` block has a prompt before each, and the rest is output."""
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
        return [command for line in lines if (command := re.sub(r"(^|\s)# .*", "", line).strip())]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def blocks(*languages, pages=PAGES):
    found = [
        Block(page, token.map[0] + 1, token.info.strip(), token.content)
        for page in pages
        for token in tokens(page)
        if token.type in ("fence", "code_block")
    ]
    return [block for block in found if not languages or block.language in languages]


def anchors(page):
    """As GitHub makes them."""
    found, parts = [], tokens(page)
    for title in (parts[at + 1] for at, token in enumerate(parts) if token.type == "heading_open"):
        words = "".join(child.content for child in title.children)
        found.append(re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if (n := found[:at].count(name)) else name for at, name in enumerate(found)}


def resolve(words):
    """The subcommand that the words after `reknit` name, and the words that are left."""
    command = COMMAND
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        assert words[0] in command.commands, f"there is no command {words[0]!r}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def parse(line):
    """Raises for what the command would refuse as a mistake of usage. Nothing runs."""
    command, words = resolve(shlex.split(line)[1:])
    command.make_context(command.name, words)
