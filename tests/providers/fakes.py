"""Simulated Gemini and Bedrock services on a loopback port, which refuse what the real ones are documented to."""

import base64
import json
import re
from itertools import groupby, pairwise
from urllib.parse import unquote

from testkit.aws_events import AWS_EVENTS, aws_chunk, aws_event
from tests.frameworks.scripted import _chat, _messages, _responses
from tests.guard.fakes import EVENTS, JSON, Server, event

INPUT, OUTPUT, THOUGHTS = 1000, 100, 60  # the thoughts are part of the output
LONGEST_ANSWER = 64_000
FALSE_STARTS = ("error", "hangs up", "ends")
FOREIGN_SIGNATURE = "skip_thought_signature_validator"


class Refused(Exception):
    def __init__(self, message, status=400):
        self.message, self.status = message, status


def refuse_unless(condition, message):
    if not condition:
        raise Refused(message)


def signature_of(model):
    return base64.urlsafe_b64encode(model.encode()).decode()


def chat_history(results):
    """A question, and a finished tool call for each result."""
    messages = [{"role": "user", "content": "Hi"}]
    for id, result in enumerate(results):
        call = {"id": f"t{id}", "type": "function", "function": {"name": "search", "arguments": "{}"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"t{id}", "content": result})
    return messages


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


class Cloud(Server):
    """Both services, and the three older formats that LiteLLM and the clouds' own clients reach."""

    text = "Done."
    output = OUTPUT  # the tokens that the answer takes, unless a cap is lower
    window = 1_000_000  # in characters of JSON
    breaks_off = False  # a stream ends in an error
    false_start = None  # one of FALSE_STARTS: how a stream fails before any of its answer

    def __init__(self):
        self.requests, self.models, self.paths = [], [], []
        self.calls = []  # the functions that the next answers call, one each
        self.failures = []  # the statuses of the next responses
        self.reply_headers = {}
        super().__init__()

    def script(self, calls):
        self.calls = list(calls)

    def answer(self, path, headers, body):
        status, kind, content = self._answer(path, body)
        if self.false_start is None or status != 200:
            return status, kind, content
        if self.false_start == "hangs up":
            self.reply_headers["Content-Length"] = "1000000"
        is_gemini = "/models/" in path
        opening = [] if is_gemini or "/chat/" in path else content[:1]  # an event that has none of the answer
        if self.false_start != "error":
            return status, kind, opening
        if kind == AWS_EVENTS:
            return status, kind, [*opening, aws_event("throttlingException", {"message": "overloaded"}, "exception")]
        error = {"error": {"code": 503, "type": "overloaded_error", "message": "overloaded", "status": "UNAVAILABLE"}}
        return status, kind, [*opening, event(error if is_gemini else {"type": "error", **error})]

    def _answer(self, path, body):
        path = unquote(path.partition("?")[0])
        request = json.loads(body)
        in_path = re.search(r"/model/(.+)/[\w-]+$|/models/([^:]+):", path)
        model = (in_path[1] or in_path[2]) if in_path else request.get("model")
        self.requests.append(request)
        self.models.append(model)
        self.paths.append(path)
        self.reply_headers = {}
        is_bedrock = "/model/" in path
        try:
            if self.failures:
                raise Refused("Try again later.", self.failures.pop(0))
            serve = self._bedrock if is_bedrock else self._google if in_path else self._other
            content = serve(path, model, request, len(body))
        except Refused as refusal:
            error = {"message": refusal.message}
            self.reply_headers = {"x-amzn-ErrorType": "ValidationException" if refusal.status == 400 else "Unavailable"}
            error = error if is_bedrock else {"error": error | {"code": refusal.status, "status": "INVALID_ARGUMENT"}}
            return refusal.status, JSON, json.dumps(error).encode()
        return (200, JSON, json.dumps(content).encode()) if isinstance(content, dict) else content

    def _other(self, path, model, request, size):
        refuse_unless(size <= self.window, f"prompt is too long: {size} tokens > {self.window} maximum")
        if path.endswith("/embeddings"):
            data = [{"object": "embedding", "index": 0, "embedding": [0.5]}]
            usage = {"prompt_tokens": INPUT, "total_tokens": INPUT}
            return {"object": "list", "model": model, "data": data, "usage": usage}
        write = _responses if "/responses" in path else _messages if "/messages" in path else _chat
        status, kind, content = write({**request, "model": model or "gpt-4o"}, self.text, [])
        if write is _chat and request.get("stream") and not request.get("stream_options"):
            del content[-2]  # the usage
        return status, kind, content

    # Gemini

    def _google(self, path, model, request, size):
        if path.endswith(":batchEmbedContents"):
            return {"embeddings": [{"values": [0.5]}], "usageMetadata": {"promptTokenCount": INPUT}}
        if path.endswith(":embedContent"):
            return {"embedding": {"values": [0.5]}, "usageMetadata": {"promptTokenCount": INPUT}}
        if path.endswith(":predict"):
            statistics = {"token_count": INPUT, "truncated": False}
            return {"predictions": [{"embeddings": {"values": [0.5], "statistics": statistics}}]}
        config = request.get("generationConfig", {})
        cap = config.get("maxOutputTokens") or config.get("max_output_tokens") or LONGEST_ANSWER
        too_long = f"The input token count ({size}) exceeds the maximum number of tokens allowed ({self.window})."
        refuse_unless(size <= self.window, too_long)
        refuse_unless(
            cap <= LONGEST_ANSWER,
            f"Unable to submit request because it has a maxOutputTokens value of {cap} but the supported range is "
            f"from 1 (inclusive) to {LONGEST_ANSWER + 1} (exclusive).",
        )
        has_level = "level" in str(config.get("thinkingConfig")).lower()
        refuse_unless(model.startswith("gemini-3") or not has_level, "Thinking level is not supported for this model.")
        _check_contents(request["contents"], model)
        part = {"text": self.text}
        if self.calls:
            name, arguments = self.calls.pop(0)
            part = {"functionCall": {"name": name, "args": arguments}, "thoughtSignature": signature_of(model)}
        output = min(cap, self.output)
        thoughts = min(THOUGHTS, output)
        usage = {"promptTokenCount": INPUT, "candidatesTokenCount": output - thoughts, "thoughtsTokenCount": thoughts}
        usage["totalTokenCount"] = INPUT + output
        finish = "MAX_TOKENS" if cap < self.output else "STOP"

        def says(part, usage, **candidate):
            candidate["content"] = {"role": "model", "parts": [part]}
            return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}

        if path.endswith(":generateContent"):
            return says(part, usage, finishReason=finish)
        last = says({"text": ""}, usage, finishReason=finish)
        if self.breaks_off:
            last = {"error": {"code": 503, "message": "The model is overloaded.", "status": "UNAVAILABLE"}}
        return 200, EVENTS, [event(says(part, {"promptTokenCount": INPUT})), event(last)]

    # Bedrock

    def _bedrock(self, path, model, request, size):
        refuse_unless(size <= self.window, "Input is too long for requested model.")
        cap = request.get("inferenceConfig", {}).get("maxTokens") or request.get("max_tokens") or LONGEST_ANSWER
        too_many = f"The maximum tokens you requested exceeds the model limit of {LONGEST_ANSWER}."
        refuse_unless(cap <= LONGEST_ANSWER, too_many)
        output = min(cap, self.output)
        if "/converse" in path:
            content = self._converse(model, request, output, streams=path.endswith("-stream"))
        else:
            content = self._invoke(model, request, output, streams=path.endswith("-stream"))
        if isinstance(content, dict):
            return content
        if self.breaks_off:
            content[-2:] = [aws_event("modelStreamErrorException", {"message": "The model broke off."}, "exception")]
        return 200, AWS_EVENTS, content

    def _converse(self, model, request, output, *, streams):
        _check_messages(request["messages"])
        cached = "cachePoint" in str(request)
        can_cache = "anthropic" in model or "nova" in model
        refuse_unless(can_cache or not cached, "You invoked an unsupported model, which does not allow prompt caching.")
        refuse_unless("anthropic" in model or "reasoningContent" not in str(request), "User messages cannot reason.")
        usage = {"inputTokens": INPUT, "outputTokens": output, "totalTokens": INPUT + output}
        if cached:
            usage |= {"inputTokens": 100, "cacheReadInputTokens": 600, "cacheWriteInputTokens": 300}
        stop = {"stopReason": "max_tokens" if output < self.output else "end_turn"}
        counts = {"usage": usage, "metrics": {"latencyMs": 1}}
        if not streams:
            return {"output": {"message": {"role": "assistant", "content": [{"text": self.text}]}}} | stop | counts
        return [
            aws_event("messageStart", {"role": "assistant"}),
            aws_event("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": self.text}}),
            aws_event("contentBlockStop", {"contentBlockIndex": 0}),
            aws_event("messageStop", stop),
            aws_event("metadata", counts),
        ]

    def _invoke(self, model, request, output, *, streams):
        refuse_unless(not {"model", "stream"} & request.keys(), "Malformed input request: extraneous key.")
        metrics = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": INPUT, "outputTokenCount": output}}
        self.reply_headers = {"X-Amzn-Bedrock-Input-Token-Count": str(INPUT)}
        if "embed" in model:
            return {"embeddings": [[0.5]]}
        self.reply_headers["X-Amzn-Bedrock-Output-Token-Count"] = str(output)
        if "anthropic" not in model:
            refuse_unless("prompt" in request, "Malformed input request: required key [prompt] not found.")
            if not streams:
                return {"outputs": [{"text": self.text, "stop_reason": "stop"}]}
            pieces = [{"outputs": [{"text": self.text}]}, {"outputs": [{"text": "", "stop_reason": "stop"}]} | metrics]
            return [aws_chunk(piece) for piece in pieces]
        refuse_unless("anthropic_version" in request, "anthropic_version: Field required")
        _, _, content = _messages({**request, "model": "claude", "stream": streams}, self.text, [])
        if not streams:
            return json.loads(content)
        *events, last = [json.loads(one.partition(b"data:")[2]) for one in content]
        return [aws_chunk(one) for one in (*events, last | metrics)]


def _count(content, kind):
    return sum(kind in part for part in content["parts"])


def _check_contents(contents, model):
    refuse_unless(all(content["parts"] for content in contents), "contents.parts must not be empty.")
    turns = groupby(enumerate(contents), lambda one: one[1].get("role") == "model" or str(one[0]))  # a stream's pieces
    contents = [
        {"role": "model" if key is True else "user", "parts": [part for _, one in turn for part in one["parts"]]}
        for key, turn in turns
    ]
    out_of_place = "Please ensure that function call turn comes immediately after a user turn or a function response."
    unanswered = "Please ensure that the number of function response parts is equal to the number of function calls."
    refuse_unless(not _count(contents[0], "functionCall") + _count(contents[0], "functionResponse"), out_of_place)
    for before, content in pairwise(contents):
        if _count(before, "functionCall") or _count(content, "functionResponse"):
            refuse_unless(_count(before, "functionCall") == _count(content, "functionResponse"), unanswered)
            refuse_unless(not _count(content, "text"), unanswered)
    signatures = [part.get("thoughtSignature") for content in contents for part in content["parts"]]
    refuse_unless({*signatures} <= {None, signature_of(model), FOREIGN_SIGNATURE}, "Corrupted thought signature.")
    turn = max(at for at, content in enumerate(contents) if content.get("role") != "model" and _count(content, "text"))
    for content in contents[turn:] if model.startswith("gemini-3") else ():
        first_call = next((part for part in content["parts"] if "functionCall" in part), None)
        refuse_unless(
            not first_call or "thoughtSignature" in first_call, "Function call is missing a thought_signature."
        )


def _check_messages(messages):
    refuse_unless(messages[0]["role"] == "user", "A conversation must start with a user message.")
    refuse_unless(all(message["content"] for message in messages), "The content field in the Message object is empty.")
    for before, message in pairwise([{"role": "assistant", "content": []}, *messages]):
        refuse_unless(before["role"] != message["role"], "A conversation must alternate between user and assistant.")
        used = [block["toolUse"]["toolUseId"] for block in before["content"] if "toolUse" in block]
        answered = [block["toolResult"]["toolUseId"] for block in message["content"] if "toolResult" in block]
        refuse_unless(used == answered, "Expected toolResult blocks for the toolUse blocks of the previous turn.")
