"""A small JSON server on loopback, for the simulated world and the demo's controls."""

import contextlib
import threading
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
    """An HTTP request, read whole."""

    method: str
    path: str
    headers: Message
    body: bytes


def error_reply(status: int, message: str) -> Reply:
    """An error, in the shape that OpenAI gives one."""
    return status, {"error": {"message": message}}


class JsonServer(ThreadingHTTPServer):
    """A server on a free loopback port, which answers with what a function returns."""

    request_queue_size = 256

    def __init__(self, answer: Callable[[Request], Reply]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        """Stop serving, and free the port."""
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
            return error_reply(413, f"send a Content-Length of at most {_LARGEST_BODY}")
        try:
            return self.server.answer(Request(self.command, self.path, self.headers, self.rfile.read(int(length))))
        except msgspec.DecodeError as error:
            return error_reply(400, str(error))

    def log_message(self, format: str, *args: Any) -> None:
        pass
