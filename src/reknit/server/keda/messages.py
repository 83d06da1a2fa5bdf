"""The messages of KEDA's `externalscaler` package. Only field numbers and types matter on the wire."""

from typing import Any, Final

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

_TEXT: Final = Field.TYPE_STRING

# Fields are numbered from 1. A type is a scalar, a message's name, or a list of one for a repeated field.
_MESSAGES: Final[dict[str, dict[str, Any]]] = {
    "Pair": {"key": _TEXT, "value": _TEXT},
    "Ref": {"name": _TEXT, "namespace": _TEXT, "metadata": ["Pair"]},  # a map is a list of pairs
    "MetricsRequest": {"ref": "Ref", "name": _TEXT},
    "Activity": {"active": Field.TYPE_BOOL},
    "Figure": {"name": _TEXT, "whole": Field.TYPE_INT64, "exact": Field.TYPE_DOUBLE},
    "Figures": {"figures": ["Figure"]},  # the targets of a spec and the values of a reading have one shape
}


def _classes() -> dict[str, Any]:
    file = FileDescriptorProto(name="keda.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), 1):
            field = message.field.add(name=field_name, number=number, label=Field.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label = Field.LABEL_REPEATED
                kind = kind[0]
            if isinstance(kind, str):
                field.type = Field.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = kind
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES: Final = _classes()
Ref: Final = _CLASSES["Ref"]
MetricsRequest: Final = _CLASSES["MetricsRequest"]
Activity: Final = _CLASSES["Activity"]
Figures: Final = _CLASSES["Figures"]
