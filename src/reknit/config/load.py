"""Reads reknit.yaml. Every complaint names the file, the line and the key."""

import re
from pathlib import Path
from typing import Any, Final

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from reknit.config import mistakes
from reknit.config.graphs import anchored
from reknit.config.model import Config

DEFAULT_FILE: Final = Path("reknit.yaml")
MAX_BYTES: Final = 2**20
MAX_DEPTH: Final = 24
MAX_VALUES: Final = 200_000  # with every alias spelt out

_TAG: Final = "tag:yaml.org,2002:"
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
    """One line for each mistake."""


def load_config(path: Path | None = None) -> Config:
    """Without a path, reknit.yaml in the working folder if there is one, or else the defaults."""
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
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{name}: a configuration may take at most {MAX_BYTES // 2**20} MiB")
    document = Document(name)
    try:
        return Config.model_validate(document.read(content))
    except ValidationError as error:
        found = dict(sorted((document.explain(details) for details in error.errors()), reverse=True))
        raise ConfigError("\n".join(reversed(found.values()))) from None


class _Float(float):
    """A number that, where text is wanted, reads as it was written: version 1.10 is not version 1.1."""

    written: str

    def __str__(self) -> str:
        return self.written


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def scan_flow_scalar(self, style: Any) -> Any:
        try:
            return super().scan_flow_scalar(style)
        except (OverflowError, ValueError):  # as from "C:\U99999999"
            problem = "an escape in this text is no character; put a path in single quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark()) from None


class Document:
    """YAML as plain data, and the line of each key."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lines: dict[mistakes.Path, int] = {(): 1}
        self._values = 0

    def read(self, content: bytes | str) -> Any:
        try:
            self._loader = _Loader(content)
            node = self._loader.get_single_node()
            return self._value(node, ()) if node else None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            context = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
            problem = str(error.problem)
            if "'\\t'" in problem:
                problem = "YAML allows no tabs here; use spaces"
            elif "'@'" in problem:
                problem = 'a key that starts with @ needs quotes, as in "@duration"'
            elif "mapping values are not allowed" in problem:
                problem += "; check the indentation, and that a plain space follows each colon here and just above"
            raise ConfigError(f"{self._name}:{line}: {problem}{context}") from None
        except RecursionError:
            raise ConfigError(f"{self._name}: a merge (<<) contains itself") from None
        except yaml.reader.ReaderError as error:
            raise ConfigError(f"{self._name}: {error.reason} at byte {error.position}; save it as UTF-8 text") from None

    def explain(self, details: ErrorDetails) -> tuple[tuple[int, str], str]:
        """Where an error is, and its line of the report."""
        cause = details.get("ctx", {}).get("error")
        path = (*details["loc"], *(cause.path if isinstance(cause, mistakes.Mistake) else ()))
        known = path
        while known not in self._lines:
            known = known[:-1]
        # Past the last key that was written come the name of a missing one, or pydantic's labels for a union.
        shown = _dotted(path if details["type"] == "missing" else known)
        message = str(cause or _reworded(details))
        if path and "://" in str(path[-1]):
            message = _hidden(message)
        return (self._lines[known], shown), self._at(self._lines[known], shown, message)

    def _value(self, node: yaml.Node, path: mistakes.Path) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(path) > MAX_DEPTH:
            raise self._error(node, path[:3], "its aliases repeat too much, or contain themselves")
        if not node.tag.startswith(_TAG) or node.tag.startswith(f"{_TAG}python"):
            raise self._error(node, path, f"the tag {node.tag} means nothing here")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            self._lines.update({(*path, index): _line(item) for index, item in enumerate(node.value)})
            return [self._value(item, (*path, index)) for index, item in enumerate(node.value)]
        try:
            return self._scalar(node)
        except (ValueError, KeyError):
            raise self._error(node, path, "this value cannot be read") from None

    def _mapping(self, node: yaml.MappingNode, path: mistakes.Path) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                for part in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(part, yaml.MappingNode):
                        raise self._error(key, path, "<< takes an alias of keys with values")
                    merged.update(self._value(part, path))
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, path, "a key must be a plain name")
            if key.tag == f"{_TAG}merge":
                continue
            here = (*path, key.value)
            if key.value in own:
                raise self._error(key, here, f"given twice; the first is on line {self._lines[here]}")
            self._lines[here] = _line(key)
            own[key.value] = self._value(value, here)
        return merged | own

    def _scalar(self, node: yaml.Node) -> Any:
        kind = node.tag.removeprefix(_TAG)
        text = node.value
        if kind == "float" and ":" not in text:
            number = _Float(self._loader.construct_object(node))
            number.written = text
            return number
        # YAML 1.1 reads 010 as eight, 1:30 as ninety and 2025-01-31 as a date; nobody here means that.
        if kind in ("null", "bool") or (kind == "int" and re.fullmatch(r"[-+]?(0|[1-9][\d_]*)", text)):
            return self._loader.construct_object(node)
        return text

    def _error(self, node: yaml.Node, path: mistakes.Path, message: str) -> ConfigError:
        return ConfigError(self._at(_line(node), _dotted(path), message))

    def _at(self, line: int, key: str, message: str) -> str:
        return f"{self._name}:{line}: {_hidden(key)}: {message}" if key else f"{self._name}:{line}: {message}"


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _dotted(path: mistakes.Path) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")


def _hidden(written: str) -> str:
    """An address may be a secret, and a refused reload is logged and shown to viewers."""
    return re.sub(r"(?<=://)[^\s']+", "***", written)


def _reworded(details: ErrorDetails) -> str:
    kind = details["type"]
    given = details["input"]
    shown = {dict: "keys with values", list: "a list", type(None): "nothing"}.get(type(given)) or _hidden(repr(given))[
        :80
    ]
    if kind == "missing":
        return "this key is required"
    if kind == "literal_error":
        choices = re.findall(r"'([^']+)'", details["ctx"]["expected"])
        return f"{shown} is not allowed; {mistakes.suggest(given, choices)}"
    if kind in _EXPECTED:
        return f"expected {_EXPECTED[kind]}, not {shown}"
    message = details["msg"].replace("Input should", "must")
    return f"{message}, not {shown}" if isinstance(given, int | float) else message
