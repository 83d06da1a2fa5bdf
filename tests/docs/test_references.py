"""What the prose points to exists."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs import manual

pytestmark = pytest.mark.parametrize("page", manual.PAGES)


def code_in(page):
    return [token.content for token in manual.inline(page) if token.type == "code_inline"]


def options_of(command, *, below=False):
    own = {"--help", *(name for one in command.params for name in (*one.opts, *one.secondary_opts))}
    inner = getattr(command, "commands", {}).values() if below else ()
    return own.union(*(options_of(one, below=True) for one in inner))


def options_in(text):
    return set(re.findall(r"(?<!\S)--[a-z][\w-]*", text.replace("[", " ")))


def test_relative_links_and_their_anchors_resolve(page):
    broken = []
    for token in manual.inline(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not (parts := urlsplit(link)).scheme:
            here = manual.ROOT / page
            file = (here.parent / unquote(parts.path)).resolve() if parts.path else here
            if not file.exists() or (parts.fragment and parts.fragment not in manual.anchors(file)):
                broken.append(link)
    assert broken == []


def test_commands_and_their_options_exist(page):
    benchmarks = "".join(file.read_text() for file in (manual.ROOT / "benchmarks").rglob("*.py"))
    anywhere = options_of(manual.COMMAND, below=True) | set(re.findall(r'"(--[\w-]+)"', benchmarks))
    for code in code_in(page):
        if code.startswith("reknit "):
            assert options_in(code) <= options_of(manual.resolve(code.split()[1:])[0]), code
        elif named := re.search(r"python -m (benchmarks\S*)(.*)", code):
            module = manual.ROOT / named[1].replace(".", "/")
            source = (module / "__main__.py" if module.is_dir() else module.with_suffix(".py")).read_text()
            assert all(f'"{option}"' in source for option in options_in(named[2])), code
        elif code.startswith("--") and not code.endswith("…"):  # that is an example of a masked secret
            assert options_in(code) <= anywhere, code


def test_the_page_is_in_a_table_of_contents(page):
    listed = {
        ((manual.ROOT / index).parent / token.attrs["href"]).resolve()
        for index in manual.PAGES
        for token in manual.inline(index)
        if index.endswith("README.md") and token.type == "link_open"
    }
    assert page == "README.md" or (manual.ROOT / page).resolve() in listed
