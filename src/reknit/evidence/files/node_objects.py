"""Objects as Node.js prints them with `console.dir`, which is how the JavaScript SDK's console exporter writes."""

import json
import re
from typing import Any, Final

START: Final = re.compile(r"\{\n  [A-Za-z_$][\w$]*: ")

_STRING: Final = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|`(?:[^`\\\n]|\\.)*+`"""
_TOKEN: Final = re.compile(
    rf"(?P<text>(?:{_STRING})(?: \+\s+(?:{_STRING}))*+)(?P<cut>\.\.\. \d+ more characters?)?"
    r"|(?P<key>[A-Za-z_$][\w$]*)(?=: )"
    r"|(?P<nothing>\bundefined\b|\[(?:Object|Array|Getter|Function|Circular)\b[^\]\n]*\]|\.\.\. \d+ more items?)"
    r"|\b[A-Z]\w*(?:\(\d+\))? (?=[{\[])"  # the name of a class
)
_PIECE: Final = re.compile(_STRING)
_ESCAPE: Final = re.compile(r'\\x(\w\w)|\\([\'`])|(")|(\\.)')


def parse(printed: str) -> Any:
    """The object. What Node.js left out is null. Raises ValueError if it is no such print."""
    return json.loads(_TOKEN.sub(_as_json, printed))


def _as_json(token: re.Match[str]) -> str:
    if token["cut"] or token["nothing"]:  # two texts that were cut short may differ in the rest
        return "null"
    if token["key"]:
        return f'"{token["key"]}"'
    if token["text"]:
        joined = "".join(piece[1:-1] for piece in _PIECE.findall(token["text"]))
        return f'"{_ESCAPE.sub(_json_escape, joined)}"'
    return ""


def _json_escape(found: re.Match[str]) -> str:
    code, apostrophe, quote, other = found.groups()
    if code:
        return f"\\u00{code}"
    return '\\"' if quote else apostrophe or other
