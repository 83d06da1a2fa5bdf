"""The processor time that the guard adds to a call of each model client, on the caller's thread.

    python -m benchmarks.clients [CLIENT...]

Each client is real, and its transport answers from memory. Calls alternate between the guard on and the guard off, and
the figure is the median of the differences. LiteLLM is in the environment of `make frameworks`.
"""

import io
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from http.server import ThreadingHTTPServer
from importlib.util import find_spec
from statistics import median
from tempfile import TemporaryDirectory
from time import thread_time_ns
from typing import Any

import reknit
from benchmarks.guard import Sink
from reknit.guard.active import active_guard
from testkit import offline  # noqa: F401

PAIRS = 600
QUESTION = "Where is my order? " * 100
HELLO = [{"role": "user", "content": QUESTION}]
CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
URL = "http://127.0.0.1:9"  # never reached
MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5", "stop_reason": "end_turn"}
MESSAGE |= {"content": [{"type": "text", "text": "Sent."}], "usage": {"input_tokens": 500, "output_tokens": 5}}


def answering(library: Any, response: dict[str, Any]) -> Any:
    return library.Client(transport=library.MockTransport(lambda request: library.Response(200, json=response)))


def with_openai() -> Callable[[], object]:
    import openai

    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Sent."}}
    response = {"model": "gpt-4o", "choices": [choice], "usage": {"prompt_tokens": 500, "completion_tokens": 5}}
    library = __import__("httpx" if openai.__version__ < "3" else "httpx2")
    client = openai.OpenAI(base_url=URL, api_key="none", http_client=answering(library, response))
    return lambda: client.chat.completions.create(model="gpt-4o", messages=HELLO, max_tokens=100)


def with_gemini() -> Callable[[], object]:
    import httpx
    from google import genai

    candidate = {"content": {"role": "model", "parts": [{"text": "Sent."}]}, "finishReason": "STOP"}
    response = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 500, "candidatesTokenCount": 5}}
    client = genai.Client(api_key="none", http_options={"base_url": URL, "httpx_client": answering(httpx, response)})
    config = genai.types.GenerateContentConfig(max_output_tokens=100)
    return lambda: client.models.generate_content(model="gemini-2.5-flash", contents=QUESTION, config=config)


def bedrock(response: dict[str, Any]) -> Any:
    import boto3
    import urllib3
    from botocore.awsrequest import AWSResponse

    def answer(**sent: Any) -> AWSResponse:
        body = urllib3.HTTPResponse(io.BytesIO(json.dumps(response).encode()), preload_content=False)
        return AWSResponse(URL, 200, {}, body)

    client = boto3.client("bedrock-runtime", endpoint_url=URL, region_name="us-east-1")
    client.meta.events.register("before-send", answer)
    return client


def with_converse() -> Callable[[], object]:
    output = {"message": {"role": "assistant", "content": [{"text": "Sent."}]}}
    client = bedrock({"output": output, "stopReason": "end_turn", "usage": {"inputTokens": 500, "outputTokens": 5}})
    messages = [{"role": "user", "content": [{"text": QUESTION}]}]
    return lambda: client.converse(modelId=CLAUDE, messages=messages, inferenceConfig={"maxTokens": 100})


def with_invoke() -> Callable[[], object]:
    client = bedrock(MESSAGE)
    body = json.dumps({"anthropic_version": "bedrock-2023-05-31", "max_tokens": 100, "messages": HELLO})
    return lambda: client.invoke_model(modelId=CLAUDE, body=body)["body"].read()


def with_litellm() -> Callable[[], object]:
    import httpx
    import litellm
    from litellm.llms.custom_httpx.http_handler import HTTPHandler

    where = {"api_base": URL, "api_key": "none", "client": HTTPHandler(client=answering(httpx, MESSAGE))}
    return lambda: litellm.completion("anthropic/claude-sonnet-4-5", HELLO, max_tokens=100, **where)


CLIENTS = {
    "openai": with_openai,
    "google-genai": with_gemini,
    "converse": with_converse,
    "invoke": with_invoke,
    "litellm": with_litellm,
}


def microseconds(call: Callable[[], object], *, guarded: bool) -> float:
    active_guard().on = guarded
    began = thread_time_ns()
    call()
    spent = thread_time_ns() - began
    active_guard().on = True
    return spent / 1000


def measure(call: Callable[[], object], budget: reknit.Budget | None) -> tuple[float, float]:
    """The time of a bare call, and what the guard adds."""
    with reknit.run("benchmark", budget=budget) if budget else nullcontext():
        pairs = [(microseconds(call, guarded=False), microseconds(call, guarded=True)) for _ in range(PAIRS)]
    return median(bare for bare, _ in pairs), median(guarded - bare for bare, guarded in pairs)


def main(names: list[str]) -> None:
    sink = ThreadingHTTPServer(("127.0.0.1", 0), Sink)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    os.environ["REKNIT_URL"] = f"http://127.0.0.1:{sink.server_port}"
    ample = reknit.Budget(usd=1000)
    with TemporaryDirectory() as home:
        os.environ |= {"REKNIT_HOME": home, "REKNIT_AGENT_TOKEN": "benchmark"}
        for name in names or [name for name in CLIENTS if name != "litellm" or find_spec(name)]:
            reknit.init(service="benchmark")
            call = CLIENTS[name]()
            bare, added = measure(call, None)
            _, budgeted = measure(call, ample)
            reknit.init(service="benchmark", daily_budget=ample)
            _, daily = measure(call, None)
            figures = f"added {added:4.0f} µs   under a budget {budgeted:4.0f} µs   under a daily one {daily:4.0f} µs"
            print(f"{name:14} bare {bare:6.0f} µs   {figures}")
        reknit.shutdown()


if __name__ == "__main__":
    main(sys.argv[1:])
