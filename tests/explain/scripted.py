"""A scripted model server on loopback, speaking OpenAI's, Groq's and Anthropic's wire formats."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class CutOff(str):
    """A reply that ends at the limit of tokens."""


class Scripted(BaseHTTPRequestHandler):
    """A reply is text, a list of (tool, arguments), a status, or a function of the request. The last one repeats."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(body)
        server.keys.append(self.headers.get("Authorization") or self.headers.get("X-Api-Key"))
        reply = server.replies[min(len(server.requests), len(server.replies)) - 1]
        reply = reply(body) if callable(reply) else reply
        if isinstance(reply, int):
            return self.send(reply, json.dumps({"error": {"message": "scripted refusal"}}))
        calls = (
            []
            if isinstance(reply, str)
            else [(f"call_{len(server.requests)}_{n}", *call) for n, call in enumerate(reply)]
        )
        sent = len(json.dumps([body["messages"], body.get("tools")])) // 3
        server.tokens += sent + 30
        if "/messages" in self.path:
            parts = [{"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given in calls]
            content, usage = parts or [{"type": "text", "text": reply}], {"input_tokens": sent, "output_tokens": 30}
            whole = {
                "id": "m",
                "type": "message",
                "role": "assistant",
                "model": body["model"],
                "stop_reason": "end_turn",
            }
            return self.send(200, json.dumps(whole | {"content": content, "usage": usage}))
        message = {"role": "assistant", "content": None if calls else reply}
        if calls:
            message["tool_calls"] = [
                {"index": n, "id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
                for n, (id, name, given) in enumerate(calls)
            ]
        whole = {"id": "c", "object": "chat.completion", "created": 1, "model": body["model"]}
        usage = {"prompt_tokens": sent, "completion_tokens": 30, "total_tokens": sent + 30}
        ending = "length" if isinstance(reply, CutOff) else "stop"
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else ending}
            return self.send(200, json.dumps(whole | {"choices": [choice], "usage": usage}))
        deltas = [message] if calls else [{"content": reply[:5]}, {"content": reply[5:]}]
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": ending}], "usage": usage})
        events = [json.dumps(whole | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
        return self.send(200, "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]), "text/event-stream")

    def send(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def handle(self):
        with suppress(ConnectionError):  # the caller gave up
            super().handle()

    def log_message(self, *arguments):
        pass


@contextmanager
def scripted(*replies):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.replies, server.requests, server.keys, server.tokens = list(replies), [], [], 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
