"""What Amazon Bedrock's formats share: a model in the path, errors, and a stream of binary messages."""

import re
from abc import abstractmethod
from functools import lru_cache
from typing import Any, Final
from urllib.parse import quote, unquote

import msgspec

from reknit.formats.aws_events import AwsEventStream, message_end
from reknit.formats.members import members_of
from reknit.formats.streams import StreamReader

_CALL: Final = re.compile(r"(.*/model/)(.+)/(converse|converse-stream|invoke|invoke-with-response-stream)")
_MAKER: Final = re.compile(r"(?:^|[./])([a-z0-9]+\.[a-z]+)(?![a-z]*\.[a-z])")
_STREAM_STATUSES: Final = {
    "validationException": 400,
    "modelTimeoutException": 408,
    "modelStreamErrorException": 424,
    "throttlingException": 429,
    "internalServerException": 500,
    "serviceUnavailableException": 503,
}


def action_in(path: str) -> str:
    """The last part of a path that calls a model, such as `converse`; empty for any other path."""
    call = _CALL.fullmatch(path) if "/model/" in path else None
    return call[3] if call else ""


@lru_cache(maxsize=256)
def model_in(path: str) -> str | None:
    """The id of the model or the inference profile in a path, or its ARN."""
    call = _CALL.fullmatch(path)
    return unquote(call[2]) if call else None


def path_for(model: str, action: str) -> str:
    """The path of a call."""
    return f"/model/{quote(model, safe='')}/{action}"


def path_with_model(path: str, model: str) -> str:
    """The same call's path for another model."""
    return path.rpartition("/model/")[0] + path_for(model, action_in(path))


def family_of(model: str | None) -> str | None:
    """The maker and the line of a model, such as `amazon.nova`; None for an ARN that does not say."""
    found = _MAKER.search(model or "")
    return found[1] if found else None


def error_message(error: Any) -> str:
    """The text and the code of an error, as Bedrock sends it or as botocore parses it."""
    members = members_of(members_of(error).get("Error") or error)
    return f"{members.get('message') or members.get('Message') or error} {members.get('code') or members.get('Code')}"


def error_status(error: Any) -> int | None:
    """The HTTP status that Bedrock documents for an exception inside a stream."""
    return _STREAM_STATUSES.get(str(members_of(error).get("code")))


class BedrockStreamReader(StreamReader):
    """The base of the readers of Bedrock's streams, whose messages each hold a JSON object."""

    def __init__(self) -> None:
        self._messages = AwsEventStream()

    def feed(self, chunk: bytes) -> None:
        """Read the messages that these bytes complete."""
        for kind, is_error, payload in self._messages.feed(chunk):
            event = members_of(msgspec.json.decode(payload or b"{}"))
            if is_error:
                self.error = {"code": kind, "message": event.get("message") or event.get("Message") or kind}
            else:
                self.read_event(kind, event)

    def event_end(self, content: bytearray, start: int) -> int | None:
        """Where the first message ends, which its first bytes say."""
        return message_end(content)

    @abstractmethod
    def read_event(self, kind: str, event: Any) -> None:
        """Note what one event says."""
