"""A small JSON server on loopback, for the simulated world and the demo's controls."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Final

import msgspec

_LARGEST_BODY: Final = 1 << 20

Reply = tuple[int, Any]


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    path: str
    headers: Message
    body: bytes


def refusal(status: int, message: str) -> Reply:
    return status, {"error": {"message": message}}


def completion(model: str, message: dict[str, Any], prompt_tokens: int, completion_tokens: int) -> Reply:
    """A model's answer, in OpenAI's format."""
    reason = "tool_calls" if "tool_calls" in message else "stop"
    tokens = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return 200, {
        "id": f"simulated-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "system_fingerprint": "simulated",
        "choices": [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}],
        "usage": {**tokens, "total_tokens": prompt_tokens + completion_tokens},
    }


class JsonServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, answer: Callable[[Request], Reply]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: JsonServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the crew is stopped in mid-request
            super().handle()

    def _serve(self) -> None:
        status, reply = self._answer()
        body = msgspec.json.encode(reply)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = _serve

    def _answer(self) -> Reply:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > _LARGEST_BODY:
            self.close_connection = True
            return refusal(413, f"send a Content-Length of at most {_LARGEST_BODY}")
        try:
            return self.server.answer(Request(self.command, self.path, self.headers, self.rfile.read(int(length))))
        except msgspec.DecodeError as error:
            return refusal(400, str(error))

    def log_message(self, format: str, *args: Any) -> None:
        pass
