"""Write the messages of an AWS event stream, as Bedrock sends them."""

import base64
import json
import struct
import zlib

AWS_EVENTS = "application/vnd.amazon.eventstream"


def aws_event(kind: str, payload: dict, message_type: str = "event") -> bytes:
    named = {f":{message_type}-type": kind, ":content-type": "application/json", ":message-type": message_type}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in named.items()
    )
    body = json.dumps(payload, ensure_ascii=False).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def aws_chunk(event: dict) -> bytes:
    """A model's own event, as InvokeModel streams it."""
    return aws_event("chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()})
