"""A provider that costs almost nothing, and that also takes a guard's telemetry and pulls, and drops them."""

import asyncio
import json
import sys

import httptools
import uvloop

CHUNKS = 50
CALL = {"id": "call_0123456789abcdef", "type": "function", "function": {"name": "search", "arguments": '{"page": 0}'}}
_HEAD = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "gpt-4o"}
_USAGE = {"prompt_tokens": 500, "completion_tokens": CHUNKS, "total_tokens": 500 + CHUNKS}


def _whole(body):
    content = json.dumps(body).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (
        len(content),
        content,
    )


def _answer(finish, **message):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
    return _whole({**_HEAD, "choices": [choice], "usage": _USAGE})


def _framed(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def _event(**members):
    return _framed(json.dumps({**_HEAD, "object": "chat.completion.chunk", **members}))


_ANSWER = _answer("stop", content="word " * CHUNKS)
_TOOL_CALL = _answer("tool_calls", content=None, tool_calls=[CALL])
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_WORD = _event(choices=[{"index": 0, "delta": {"content": "word "}, "finish_reason": None}])
_FINISH = _event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
_COUNTS = _event(choices=[], usage=_USAGE)
_END = _framed("[DONE]") + b"0\r\n\r\n"


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.url = url
        self.parts = []

    def on_body(self, part):
        self.parts.append(part)

    def on_message_complete(self):
        body = b"".join(self.parts)
        ends = body[:200] + body[-200:]
        if self.url.endswith(b"/pull"):
            wait = 1.0 if b'"wait":true' in body else 0.0
            asyncio.get_running_loop().call_later(wait, self._write, _whole({"revision": "1"}))
        elif not self.url.endswith(b"/completions"):
            self._write(_whole({}))
        elif b"stay-open" in ends:
            self._write(_STREAM_HEAD)
            self._trickle()
        elif b'"stream":true' in ends or b'"stream": true' in ends:
            counts = _COUNTS if b"include_usage" in ends else b""
            self._write(_STREAM_HEAD + _WORD * CHUNKS + _FINISH + counts + _END)
        else:
            self._write(_TOOL_CALL if b"call-a-tool" in ends else _ANSWER)

    def _trickle(self):
        if self._write(_WORD):
            asyncio.get_running_loop().call_later(1.0, self._trickle)

    def _write(self, data):
        if self.transport.is_closing():
            return False
        self.transport.write(data)
        return True


async def _serve(port):
    server = await asyncio.get_running_loop().create_server(_Connection, "127.0.0.1", port, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
