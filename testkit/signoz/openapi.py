"""Holds request bodies to SigNoz's own OpenAPI file. SigNoz refuses unknown fields, so this does too."""

import json
import os
import re
from functools import cache
from pathlib import Path

import yaml
from jsonschema import Draft4Validator, validators

UNDOCUMENTED = {("GET", "/api/v1/version")}  # it is served, and the live suite asks for it
_SPEC = "signoz/server/openapi.yml"
_valid_shapes = set()  # most tests send the same ones, and checking is slow


@cache
def _document(folder):
    def strict(node):
        if isinstance(node, list):
            return [strict(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: strict(value) for key, value in node.items()}
        if node.get("type") == "object" and "properties" in node and "oneOf" not in node:
            node.setdefault("additionalProperties", False)
        if node.get("nullable") is True and "type" in node:
            node["type"] = [node["type"], "null"]
        return node

    return strict(yaml.load((Path(folder) / _SPEC).read_bytes(), yaml.CSafeLoader))


def _one_of(validator, choices, instance, schema):
    """By the discriminator where there is one. Otherwise the variants overlap, and any may match."""
    if not (told := schema.get("discriminator")):
        yield from Draft4Validator.VALIDATORS["anyOf"](validator, choices, instance, schema)
    else:
        variant = told["mapping"].get(instance.get(told["propertyName"]))
        yield from validator.descend(instance, {"$ref": variant} if variant else {"not": {}})


_Validator = validators.extend(Draft4Validator, {"oneOf": _one_of})


def mistakes(folder, method, path, body):
    document = _document(folder)
    path = re.sub(r"/[0-9a-f-]{36}$", "/{id}", path)
    if (method, path) in UNDOCUMENTED:
        return []
    if not (operation := document["paths"].get(path, {}).get(method.lower())) or operation.get("deprecated"):
        return [f"{method} {path} is not in the API"]
    if body is None:
        return []
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    errors = _Validator({**schema, "components": document["components"]}).iter_errors(body)
    return [f"{method} {path} {error.json_path}: {error.message[:300]}" for error in errors]


def check_all(requests):
    """Each different shape of request. Without the file there is nothing to check by; in CI that is a failure."""
    folder = os.environ.get("REKNIT_SHARED", "")
    if not (Path(folder) / _SPEC).exists():
        assert not os.environ.get("CI"), "REKNIT_SHARED must name the folder of public data in CI"
        return
    shapes = {re.sub(r'"expression": "(\\.|[^"\\])*"|\d+', "", json.dumps(one)): one for one in list(requests)}
    assert [mistake for shape in shapes.keys() - _valid_shapes for mistake in mistakes(folder, *shapes[shape])] == []
    _valid_shapes.update(shapes)
