"""Reads the YAML that users write. Every complaint names the file, the line and the key."""

import re
from typing import Any, Final

import yaml

KeyPath = tuple[str | int, ...]

MAX_BYTES: Final = 2**20
MAX_DEPTH: Final = 24
MAX_VALUES: Final = 200_000  # with every alias spelt out

_TAG: Final = "tag:yaml.org,2002:"


class YamlError(ValueError):
    """The content is not YAML that can be read; the message says where and why."""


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


class YamlDocument:
    """YAML as plain data, and the line of each key."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.lines: dict[KeyPath, int] = {(): 1}
        self._values = 0

    def read(self, content: bytes | str) -> Any:
        """The content as plain data; None if it is empty. Raises YamlError."""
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
            raise YamlError(f"{self._name}:{line}: {problem}{context}") from None
        except RecursionError:
            raise YamlError(f"{self._name}: a merge (<<) contains itself") from None
        except yaml.reader.ReaderError as error:
            raise YamlError(f"{self._name}: {error.reason} at byte {error.position}; save it as UTF-8 text") from None

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(path) > MAX_DEPTH:
            raise self._error(node, path[:3], "its aliases repeat too much, or contain themselves")
        if not node.tag.startswith(_TAG) or node.tag.startswith(f"{_TAG}python"):
            raise self._error(node, path, f"the tag {node.tag} means nothing here")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            self.lines.update({(*path, index): _line(item) for index, item in enumerate(node.value)})
            return [self._value(item, (*path, index)) for index, item in enumerate(node.value)]
        try:
            return self._scalar(node)
        except (ValueError, KeyError):
            raise self._error(node, path, "this value cannot be read") from None

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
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
                raise self._error(key, here, f"given twice; the first is on line {self.lines[here]}")
            self.lines[here] = _line(key)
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

    def _error(self, node: yaml.Node, path: KeyPath, message: str) -> YamlError:
        return YamlError(self.complaint(_line(node), dotted(path), message))

    def complaint(self, line: int, key: str, message: str) -> str:
        """One line of a report: the file, the line, the key if there is one, and what is wrong."""
        place = f"{self._name}:{line}"
        return f"{place}: {hide_addresses(key)}: {message}" if key else f"{place}: {message}"


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def dotted(path: KeyPath) -> str:
    """A key's path as a user would write it, such as `steps[0].tool`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")


def hide_addresses(written: str) -> str:
    """The text without its addresses. One may be a secret, and a refused reload is logged and shown to viewers."""
    return re.sub(r"(?<=://)[^\s']+", "***", written)
