"""API bodies as Terraform for SigNoz's provider, which takes the same in snake_case with each variant named."""

import re
from typing import Any, Final

from pydantic.alias_generators import to_snake

from reknit.evidence.signoz.queries import Json

PROVIDER: Final = """\
terraform {
  required_providers {
    signoz = {
      source = "signoz/signoz"
    }
  }
}

# Set SIGNOZ_ENDPOINT and SIGNOZ_ACCESS_TOKEN. The rules need their channel first: `reknit signoz apply --only channel`.
provider "signoz" {}
"""

_OWN_KEYS: Final = ("labels", "annotations", "panels")  # maps whose keys are names, not fields
_VARIANTS: Final = ("thresholds", "evaluation", "layouts", "plugin")  # told apart by `kind`
_IDENTIFIER: Final = re.compile(r"[a-z_][a-z0-9_]*")


def resource(kind: str, name: str, body: Json) -> str:
    """One rule or dashboard as a Terraform resource."""
    fields = _converted({key: value for key, value in body.items() if key != "version"}, "")
    return f'resource "signoz_{kind}" "{name}" {_written(fields, "")}\n'


def _converted(node: Any, key: str) -> Any:
    if isinstance(node, list):
        return [_converted(item, key) for item in node]
    if not isinstance(node, dict):
        return str(node) if key == "stepInterval" else node
    if key in _OWN_KEYS:
        return {name: _converted(value, "") for name, value in node.items()}
    fields = {to_snake(name.lstrip("$")): _converted(value, name) for name, value in node.items()}
    if key == "spec" and "signal" in node:
        return {node["signal"]: fields}
    if key == "queries" and "type" in node:
        return {node["type"]: fields}
    return {to_snake(node["kind"].removeprefix("signoz/")): fields} if key in _VARIANTS else fields


def _written(node: Any, indent: str) -> str:
    inner = indent + "  "
    if isinstance(node, dict) and node:
        keys = {key: key if _IDENTIFIER.fullmatch(key) else _string(key) for key in node}
        simple = [key for key, value in node.items() if not (isinstance(value, dict | list) and value)]
        width = max((len(keys[key]) for key in simple), default=0)
        lines = [f"{inner}{keys[key]:{width}} = {_written(node[key], inner)}\n" for key in simple]
        lines += [f"{inner}{keys[key]} = {_written(node[key], inner)}\n" for key in node if key not in simple]
        return f"{{\n{''.join(lines)}{indent}}}"
    if isinstance(node, list) and node:
        return "[\n" + "".join(f"{inner}{_written(item, inner)},\n" for item in node) + f"{indent}]"
    return _string(node) if isinstance(node, str) else str(node).lower()


def _string(text: str) -> str:
    text = text.replace("\\", "\\\\").replace('"', '\\"')
    # As an escape, a $ or % can start no template, whatever stands beside it.
    return '"' + re.sub(r"[\x00-\x1f\x7f]|[$%](?=[$%]*\{)", lambda found: f"\\u{ord(found[0]):04x}", text) + '"'
