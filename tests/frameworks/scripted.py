"""A simulated model on a loopback port, which speaks the three wire formats, whole or streamed."""

import itertools
import json

from tests.guard.fakes import EVENTS, Server, completion, event, reply

INPUT, OUTPUT = 1000, 100


def call(tool, **arguments):
    return tool, arguments


def history(request):
    return request.get("messages") or request["input"]


def results(request):
    """What the model has been told of its tool calls, in order."""
    told = [item for item in history(request) if item.get("role") == "tool" or "output" in item]
    blocks = [block for item in history(request) if isinstance(item.get("content"), list) for block in item["content"]]
    told += [block for block in blocks if block["type"] == "tool_result"]
    return [str(item.get("content", item.get("output"))) for item in told]


class Model(Server):
    """`decide(request)` gives the text of an answer, or a list of tool calls."""

    def __init__(self):
        self.requests, self._ids = [], itertools.count()
        self.decide = lambda request: "Done."
        super().__init__()

    def script(self, *turns):
        """Make each list of calls in turn, then answer. Each conversation keeps its own place."""
        places = dict(zip(itertools.accumulate(map(len, turns), initial=0), turns, strict=False))
        self.decide = lambda request: places.get(len(results(request)), "Done.")

    def answer(self, path, headers, body):
        self.requests.append(request := json.loads(body))
        decision = self.decide(request)
        if isinstance(decision, tuple):  # a reply as it is
            return decision
        text, calls = (decision, []) if isinstance(decision, str) else (None, decision)
        calls = [(f"call_{next(self._ids)}", name, json.dumps(arguments)) for name, arguments in calls]
        write = _responses if "/responses" in path else _messages if "/messages" in path else _chat
        return write(request, text, calls)


def _chat(request, text, calls):
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (id, name, arguments) in enumerate(calls)
        ]
    whole = completion(INPUT, OUTPUT, request["model"]) | {"id": f"c{len(history(request))}-{id(request)}"}
    choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    if not request.get("stream"):
        return reply(whole | {"choices": [choice | {"message": message}]})
    chunk = whole | {"object": "chat.completion.chunk"}
    deltas = [message | {"tool_calls": [one]} for one in message.get("tool_calls", ())] or [message]  # as OpenAI does
    choices = [{"index": 0, "finish_reason": None, "delta": delta} for delta in deltas]
    choices[-1] |= choice
    events = [event(chunk | {"choices": [one], "usage": None}) for one in choices]
    return 200, EVENTS, [*events, event(chunk | {"choices": []}), b"data: [DONE]\n\n"]


def _responses(request, text, calls):
    items = [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": arguments}
        for id, name, arguments in calls
    ]
    if not calls:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        items = [{"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": content}]
    usage = {
        "input_tokens": INPUT,
        "output_tokens": OUTPUT,
        "total_tokens": INPUT + OUTPUT,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    whole = {"id": "r1", "object": "response", "created_at": 1, "model": request["model"], "status": "completed"}
    whole |= {"output": items, "usage": usage, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    if not request.get("stream"):
        return reply(whole)
    events = [{"type": "response.created", "response": whole | {"output": [], "usage": None}}]
    for at, item in enumerate(items):
        events += [
            {"type": f"response.output_item.{when}", "output_index": at, "item": item} for when in ("added", "done")
        ]
    events.append({"type": "response.completed", "response": whole})
    return 200, EVENTS, [event(one | {"sequence_number": number}) for number, one in enumerate(events)]


def _messages(request, text, calls):
    blocks = [{"type": "tool_use", "id": id, "name": name, "input": json.loads(given)} for id, name, given in calls]
    blocks = blocks or [{"type": "text", "text": text}]
    end = {"stop_reason": "tool_use" if calls else "end_turn"}
    whole = {"id": f"m{len(history(request))}", "type": "message", "role": "assistant", "model": request["model"]}
    usage = {"input_tokens": INPUT, "output_tokens": OUTPUT}
    if not request.get("stream"):
        return reply(whole | end | {"content": blocks, "usage": usage})
    events = [{"type": "message_start", "message": whole | {"content": [], "usage": usage | {"output_tokens": 1}}}]
    for index, block in enumerate(blocks):
        empty, delta = {"text": ""}, {"type": "text_delta", "text": text}
        if calls:
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": end, "usage": usage}, {"type": "message_stop"}]
    return 200, EVENTS, [f"event: {one['type']}\n".encode() + event(one) for one in events]
