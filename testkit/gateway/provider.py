"""A simulated provider that speaks all four formats. Its model calls the first tool once, and then answers."""

import json
import secrets
from dataclasses import dataclass

from aiohttp import web

from reknit.formats import format_for

ANSWER = "All done."
INPUT_TOKENS = 1000
OUTPUT_TOKENS = 100


@dataclass
class Received:
    method: str
    target: str
    headers: object
    content: bytes

    @property
    def body(self):
        return json.loads(self.content)


class SimulatedProvider:
    """Set `respond` to a coroutine function of the request to answer in any other way."""

    url = ""

    def __init__(self):
        self.received = []
        self.respond = None
        self.failing = set()  # models
        self.loops = False  # it calls the tool again after its result
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True, auto_decompress=False, access_log=None),
            shutdown_timeout=0.1,
        )

    async def start(self):
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def close(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        content = await request.content.read()
        self.received.append(Received(request.method, request.raw_path, request.headers, content))
        if self.respond is not None and (response := await self.respond(request)) is not None:
            return response
        format = format_for(request.path)
        if format is None:
            return web.json_response({"data": []})
        try:
            body = json.loads(content)
        except ValueError:
            return web.json_response({"error": {"message": "The body is not JSON."}}, status=400)
        model = body.get("model") or request.path.rpartition("/")[2].partition(":")[0]
        if model in self.failing:
            return web.json_response({"error": {"message": "The server had an error."}}, status=500)
        if why := _mistake(body):
            return web.json_response({"error": {"message": why}}, status=400)
        tools = [(tool.get("function") or tool)["name"] for tool in format.tool_definitions(body)]
        has_result = format.speaker(format.messages(body)[-1]) == "result"
        tool = tools[0] if tools and (self.loops or not has_result) else None
        whole, events = WRITERS[format.name](model, tool, body)
        if not (body.get("stream") or "stream" in request.path):
            return web.json_response(whole)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            await response.write(f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())
        return response


def _mistake(body):
    if body.get("tools") == [] and "messages" in body:
        return "'tools' must not be empty."
    if "messages" in body and "tool_choice" in body and "tools" not in body:
        return "'tool_choice' is only allowed when 'tools' are specified."
    return None


def _id(prefix):
    return f"{prefix}_{secrets.token_hex(12)}"


def _chat(model, tool, body):
    head = {"id": _id("chatcmpl"), "object": "chat.completion", "created": 1, "model": model}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    usage["total_tokens"] = INPUT_TOKENS + OUTPUT_TOKENS
    message = {"role": "assistant", "content": ANSWER}
    if tool:
        call = {
            "index": 0,
            "id": _id("call"),
            "type": "function",
            "function": {"name": tool, "arguments": '{"q": "x"}'},
        }
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
    finish = "tool_calls" if tool else "stop"
    chunk = {**head, "object": "chat.completion.chunk"}
    events = [
        {**chunk, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
    ]
    if body.get("stream_options", {}).get("include_usage"):
        events.append({**chunk, "choices": [], "usage": usage})
    whole = {**head, "choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}
    return whole, [*events, "[DONE]"]


def _responses(model, tool, body):
    text = {"type": "output_text", "text": ANSWER, "annotations": []}
    item = {"type": "message", "id": _id("msg"), "role": "assistant", "status": "completed", "content": [text]}
    if tool:
        item = {"type": "function_call", "id": _id("fc"), "call_id": _id("call"), "name": tool, "status": "completed"}
        item["arguments"] = '{"q": "x"}'
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
    head = {"id": _id("resp"), "object": "response", "created_at": 1, "model": model}
    whole = {**head, "status": "completed", "output": [item], "usage": usage}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    events = [
        {"type": "response.created", "response": {**head, "status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item if tool else {**item, "content": []}},
        *([] if tool else [{"type": "response.output_text.delta", **place, "delta": ANSWER}]),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    return whole, [{**event, "sequence_number": number} for number, event in enumerate(events)]


def _messages(model, tool, body):
    block = {"type": "text", "text": ANSWER}
    start = {**block, "text": ""}
    delta = {"type": "text_delta", "text": ANSWER}
    if tool:
        block = {"type": "tool_use", "id": _id("toolu"), "name": tool, "input": {"q": "x"}}
        start = {**block, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": '{"q": "x"}'}
    head = {"id": _id("msg"), "type": "message", "role": "assistant", "model": model}
    stop = {"stop_reason": "tool_use" if tool else "end_turn", "stop_sequence": None}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    return {**head, "content": [block], **stop, "usage": usage}, [
        {"type": "message_start", "message": {**head, "content": [], "usage": {**usage, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": start},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT_TOKENS}},
        {"type": "message_stop"},
    ]


def _gemini(model, tool, body):
    part = {"functionCall": {"name": tool, "args": {"q": "x"}}} if tool else {"text": ANSWER}
    whole = {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": INPUT_TOKENS, "candidatesTokenCount": OUTPUT_TOKENS},
        "modelVersion": model,
    }
    return whole, [whole]


WRITERS = {"chat": _chat, "responses": _responses, "messages": _messages, "gemini": _gemini}
