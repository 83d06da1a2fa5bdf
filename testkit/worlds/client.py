"""The real openai client, with the simulated provider in place of the network."""

import asyncio
import json
from contextvars import ContextVar
from functools import cache
from typing import Any

import httpx2
import openai
from openai._models import FinalRequestOptions
from openai.types.chat import ChatCompletion

from testkit.worlds.backends import Backends, Completion
from testkit.worlds.faults import CHEAP_MODEL, MAIN_MODEL, SPARE_MODEL
from testkit.worlds.responses import TIMED_OUT, Reply
from testkit.worlds.visits import Visit

_URL = "http://provider.invalid/v1"
_PATH = "/chat/completions"
_REQUEST = httpx2.Request("POST", _URL + _PATH)
_SNAPSHOTS = {MAIN_MODEL: "gpt-4o-2024-08-06", SPARE_MODEL: "gpt-4.1-2025-04-14", CHEAP_MODEL: "gpt-4o-mini-2024-07-18"}

# Whose request the provider is answering.
_caller: ContextVar[tuple[Backends, Visit]] = ContextVar("caller")


async def create_completion(backends: Backends, visit: Visit, question: str, *, full: bool) -> ChatCompletion:
    """Ask the main model. The guard's patch on the client sees the call, and may change it.

    With `full`, the client writes and reads HTTP. Without it, the part of the client below the patch is skipped.
    """
    _caller.set((backends, visit))
    options = _request_options(question)
    if full:
        return await _client(openai.AsyncOpenAI).chat.completions.create(**options.json_data)
    return await _client(_QuickClient).request(ChatCompletion, options)


@cache
def _request_options(question: str) -> Any:
    body = {"model": MAIN_MODEL, "messages": [{"role": "user", "content": question}]}
    return FinalRequestOptions.construct(method="post", url=_PATH, json_data=body)


@cache
def _client(kind: type[openai.AsyncOpenAI]) -> openai.AsyncOpenAI:
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(_handle), trust_env=False)
    client = kind(api_key="dummy", base_url=_URL, http_client=http, max_retries=0)
    client._platform = "Linux"  # or it asks a thread, for which the simulated clock does not wait
    return client


async def _handle(request: httpx2.Request) -> httpx2.Response:
    completion = await _complete(json.loads(request.content)["model"])
    if completion.reply.status == TIMED_OUT:
        raise httpx2.ReadTimeout("timed out", request=request)
    return httpx2.Response(completion.reply.status, json=_body(*completion[:4]))


async def _complete(model: str) -> Completion:
    backends, visit = _caller.get()
    completion = backends.complete(visit, model)
    await asyncio.sleep(completion.seconds)
    return completion


class _QuickClient(openai.AsyncOpenAI):
    """Gives the client's own objects and exceptions without HTTP, and parses each distinct reply once."""

    async def _request_with_retries(self, cast_to: Any, options: Any, **ignored: Any) -> Any:
        completion = await _complete(options.json_data["model"])
        if completion.reply.status == TIMED_OUT:
            raise openai.APITimeoutError(_REQUEST)
        response, parsed = _response(*completion[:4])
        if response.is_error:
            raise self._make_status_error_from_response(response)
        return parsed, response


@cache
def _response(reply: Reply, model: str, input_tokens: int, output_tokens: int) -> tuple[httpx2.Response, Any]:
    body = _body(reply, model, input_tokens, output_tokens)
    response = httpx2.Response(reply.status, json=body, request=_REQUEST)
    return response, ChatCompletion.construct(**body)


def _body(reply: Reply, model: str, input_tokens: int, output_tokens: int) -> dict[str, Any]:
    if reply.status != 200:
        return {"error": {"message": reply.error}}
    message: dict[str, Any] = {"role": "assistant", "content": reply.text, "refusal": reply.refusal}
    if reply.tool_arguments is not None:
        function = {"name": "search", "arguments": reply.tool_arguments}
        message["tool_calls"] = [{"id": "call_1", "type": "function", "function": function}]
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": _SNAPSHOTS[model],
        "choices": [{"index": 0, "finish_reason": reply.finish_reason, "message": message}],
        "usage": {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
        },
    }
