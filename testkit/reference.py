"""Write the manual's two reference pages from the docstrings: `make reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any, Final

import griffe
import typer.main

from reknit.cli import app

DOCS: Final = Path(__file__).parents[1] / "docs"
MODULES: Final = {
    "reknit": None,  # all that it exports
    "reknit.testing": ["cure", "off"],
    "reknit.rewind": None,
    "reknit.supervisor": ["CureCall", "CureHandler"],
}
_NOTICE: Final = "<!-- Made from the docstrings by `make reference`. Edit those, not this page. -->"
_WIDTH: Final = 100


def pages() -> dict[Path, str]:
    """Each page's path, with the text that it should have."""
    return {DOCS / "reference.md": _page(_python_page()), DOCS / "commands.md": _page(_commands_page())}


def _page(paragraphs: Iterator[str]) -> str:
    return "\n\n".join([_NOTICE, *paragraphs]) + "\n"


def _python_page() -> Iterator[str]:
    yield "# Python reference"
    yield "Every public name, with its arguments. [The guard](guard.md) shows how they fit together."
    for module_name, names in MODULES.items():
        module = import_module(module_name)
        yield f"## `{module_name}`"
        for name in sorted(names or module.__all__, key=str.lower):
            yield from _entry(f"{module_name}.{name}", getattr(module, name), "###")


def _entry(name: str, value: Any, heading: str) -> Iterator[str]:
    yield f"{heading} `{name}`"
    if _is_called_by_users(value):
        yield f"```py\n{_signature(name, value)}\n```"
    yield from _docstring(inspect.getdoc(value) or "")
    if not inspect.isclass(value):
        return
    for member_name, member in vars(value).items():
        if not member_name.startswith("_") and isinstance(member, property | classmethod | FunctionType):
            yield from _entry(f"{value.__name__}.{member_name}", getattr(value, member_name), "####")


def _is_called_by_users(value: Any) -> bool:
    if not inspect.isclass(value):
        return callable(value)
    is_made = "not made directly" not in (value.__doc__ or "") and not getattr(value, "_is_protocol", False)
    return is_made and not issubclass(value, Exception)


def _signature(name: str, value: Any) -> str:
    """Without annotations, which the table of arguments makes needless."""
    parameters = [one for one in inspect.signature(value).parameters.values() if one.name != "self"]
    text = str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))
    text = text.replace("<factory>", "...")
    if len(name + text) <= _WIDTH:
        return name + text
    return name + "(\n" + "".join(f"    {part},\n" for part in re.split(r", (?=[\w*/])", text[1:-1])) + ")"


def _docstring(text: str) -> Iterator[str]:
    text, _, example = text.partition("\nExample:\n")
    for section in griffe.Docstring(text).parse("google", warnings=False):
        match section.kind.value:
            case "parameters":
                yield _table("Argument", [(f"`{one.name}`", one.description) for one in section.value])
            case "attributes":
                yield _table("Attribute", [(f"`{one.name}`", one.description) for one in section.value])
            case "returns":
                yield "**Returns:** " + " ".join(one.description for one in section.value)
            case "raises":
                yield _table("Raises", [(f"`{one.annotation}`", one.description) for one in section.value])
            case _:
                yield section.value
    if example:
        yield f"```py\n{textwrap.dedent(example)}\n```"


def _table(subject: str, rows: list[tuple[str, str]]) -> str:
    lines = [f"| {subject} | Meaning |", "|---|---|"]
    for name, meaning in rows:
        cell = " ".join(meaning.split()).replace("|", r"\|")
        lines.append(f"| {name} | {cell} |")
    return "\n".join(lines)


def _commands_page() -> Iterator[str]:
    yield "# Command reference"
    yield "Every command, with its options. Each prints the same with `--help`."
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield from _command(f"reknit {name}", command, "##")


def _command(name: str, command: Any, heading: str) -> Iterator[str]:
    if command.hidden:
        return
    yield f"{heading} `{name}`"
    yield inspect.cleandoc(command.help or "")
    rows = [(_parameter_name(one), _parameter_help(one)) for one in command.params if not one.hidden]
    if rows:
        yield _table("Argument or option", rows)
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {inner_name}", inner, "###")


def _parameter_name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"`{(parameter.metavar or parameter.name).upper()}`"
    return ", ".join(f"`{option}`" for option in (*parameter.opts, *parameter.secondary_opts))


def _parameter_help(parameter: Any) -> str:
    has_default = parameter.show_default and parameter.default not in (None, False, "", [], ())
    default = f" The default is `{getattr(parameter.default, 'value', parameter.default)}`." if has_default else ""
    return (parameter.help or "") + default


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
