"""Reads reknit.yaml. Every complaint names the file, the line and the key."""

import re
from pathlib import Path
from typing import Final

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from reknit.common.yaml_files import MAX_BYTES, YamlDocument, YamlError, dotted, hide_addresses
from reknit.config import mistakes
from reknit.config.graphs import anchored
from reknit.config.model import Config

DEFAULT_FILE: Final = Path("reknit.yaml")
_EXPECTED: Final = {
    "tuple_type": "a list, such as [one, two]",
    "dict_type": "keys with values, such as {key: value}",
    "model_type": "keys with values, such as {key: value}",
    "float_parsing": "a plain number, such as 0.3",
    "float_type": "a plain number, such as 0.3",
    "int_parsing": "a whole number, such as 8000",
    "int_type": "a whole number, such as 8000",
    "int_from_float": "a whole number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "text (in quotes, if it looks like something else)",
}


class ConfigError(Exception):
    """A configuration cannot be used. The message has one line for each mistake."""


def load_config(path: Path | None = None) -> Config:
    """Read a configuration file: without a path, reknit.yaml in the working folder, or else the defaults."""
    if path is None and not DEFAULT_FILE.exists():
        return Config()
    path = path or DEFAULT_FILE
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    config = parse_config(content, str(path))
    return config.model_copy(update={"graphs": anchored(config.graphs, path.parent)})


def parse_config(content: bytes | str, name: str = str(DEFAULT_FILE)) -> Config:
    """Read a configuration's text. Raises ConfigError, which calls the file `name`."""
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{name}: a configuration may take at most {MAX_BYTES // 2**20} MiB")
    document = YamlDocument(name)
    try:
        return Config.model_validate(document.read(content))
    except YamlError as error:
        raise ConfigError(str(error)) from None
    except ValidationError as error:
        found = dict(sorted((_explain(document, details) for details in error.errors()), reverse=True))
        raise ConfigError("\n".join(reversed(found.values()))) from None


def _explain(document: YamlDocument, details: ErrorDetails) -> tuple[tuple[int, str], str]:
    """Where an error is, and its line of the report."""
    cause = details.get("ctx", {}).get("error")
    path = (*details["loc"], *(cause.path if isinstance(cause, mistakes.Mistake) else ()))
    known = path
    while known not in document.lines:
        known = known[:-1]
    # Past the last key that was written come the name of a missing one, or pydantic's labels for a union.
    shown = dotted(path if details["type"] == "missing" else known)
    message = str(cause or _reworded(details))
    if path and "://" in str(path[-1]):
        message = hide_addresses(message)
    return (document.lines[known], shown), document.complaint(document.lines[known], shown, message)


def _reworded(details: ErrorDetails) -> str:
    kind = details["type"]
    given = details["input"]
    shown = {dict: "keys with values", list: "a list", type(None): "nothing"}.get(type(given)) or hide_addresses(
        repr(given)
    )[:80]
    if kind == "missing":
        return "this key is required"
    if kind == "literal_error":
        choices = re.findall(r"'([^']+)'", details["ctx"]["expected"])
        return f"{shown} is not allowed; {mistakes.suggest(given, choices)}"
    if kind in _EXPECTED:
        return f"expected {_EXPECTED[kind]}, not {shown}"
    message = details["msg"].replace("Input should", "must")
    return f"{message}, not {shown}" if isinstance(given, int | float) else message
