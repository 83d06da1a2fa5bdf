"""The same conversation through each real client, at a simulated service."""

import asyncio
import base64
import json
from dataclasses import dataclass
from functools import cache

import aiobotocore.session
import boto3
import httpx
from botocore.config import Config
from google import genai
from google.oauth2.credentials import Credentials

from tests.providers.fakes import signature_of

AWS = {"region_name": "us-east-1", "aws_access_key_id": "none", "aws_secret_access_key": "none"}
NO_RETRIES = Config(retries={"total_max_attempts": 1})
CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
HAIKU = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
boto_session = cache(boto3.Session)  # which keeps what it has loaded
aio_session = cache(aiobotocore.session.get_session)


def gemini_client(url, vertex=False):
    options = {
        "base_url": url,
        "client_args": {"verify": _ssl()},
        "async_client_args": {"verify": _ssl(), "ssl": _ssl()},
    }
    if not vertex:
        return genai.Client(api_key="none", vertexai=False, http_options=options)
    credentials = Credentials(token="none")
    return genai.Client(vertexai=True, project="p", location="global", credentials=credentials, http_options=options)


@cache
def _ssl():
    return httpx.create_ssl_context()  # it takes far longer than a call


def bedrock_client(url, config=NO_RETRIES):
    return boto_session().client("bedrock-runtime", endpoint_url=url, config=config, **AWS)


@dataclass
class Driver:
    """`ask` sends a question after a finished tool call for each of `results`, and gives the answer's text."""

    url: str
    awaited: bool = False
    streams: bool = False

    def ask(self, results=(), cap=None):
        request = self.request(results, cap)
        return asyncio.run(self.send_async(request)) if self.awaited else self.send(request)


class Gemini(Driver):
    provider, model, cheaper = "gcp.gemini", "gemini-3-pro-preview", "gemini-3-flash-preview"
    usd = (1000 * 2 + 100 * 12) / 1e6
    vertex = False

    def request(self, results, cap):
        contents = [{"role": "user", "parts": [{"text": "Hi"}]}]
        signature = base64.urlsafe_b64decode(signature_of(self.model))
        for result in results:
            call = {"function_call": {"name": "search", "args": {}}, "thought_signature": signature}
            contents.append({"role": "model", "parts": [{"text": "Hm.", "thought": True}, call]})
            response = {"name": "search", "response": {"result": result}}
            contents.append({"role": "user", "parts": [{"function_response": response}]})
        config = {"max_output_tokens": cap, "thinking_config": {"thinking_level": "low"}}
        return {"model": self.model, "contents": contents, "config": config}

    def send(self, request):
        with gemini_client(self.url, self.vertex) as client:
            if not self.streams:
                return client.models.generate_content(**request).text
            return "".join(chunk.text for chunk in client.models.generate_content_stream(**request))

    async def send_async(self, request):
        async with gemini_client(self.url, self.vertex).aio as client:
            if not self.streams:
                return (await client.models.generate_content(**request)).text
            return "".join([chunk.text async for chunk in await client.models.generate_content_stream(**request)])


class Vertex(Gemini):
    provider = "gcp.vertex_ai"
    vertex = True


class Converse(Driver):
    provider, model, cheaper = "aws.bedrock", CLAUDE, HAIKU
    usd = (1000 * 3.3 + 100 * 16.5) / 1e6
    methods, events = ("converse", "converse_stream"), "stream"

    def request(self, results, cap):
        messages = [{"role": "user", "content": [{"text": "Hi"}]}]
        for id, result in enumerate(results):
            thought = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": f"s{id}"}}}
            use = {"toolUse": {"toolUseId": f"t{id}", "name": "search", "input": {}}}
            messages.append({"role": "assistant", "content": [thought, use]})
            block = {"toolResult": {"toolUseId": f"t{id}", "content": [{"text": result}]}}
            messages.append({"role": "user", "content": [block]})
        return {"modelId": self.model, "messages": messages, "inferenceConfig": {"maxTokens": cap} if cap else {}}

    def send(self, request):
        response = getattr(bedrock_client(self.url), self.methods[self.streams])(**request)
        if self.streams:
            return "".join(map(self.piece, response[self.events]))
        return self.text(json.load(response["body"]) if "body" in response else response)

    async def send_async(self, request):
        opening = aio_session().create_client("bedrock-runtime", endpoint_url=self.url, config=NO_RETRIES, **AWS)
        async with opening as client:
            response = await getattr(client, self.methods[self.streams])(**request)
            if self.streams:
                return "".join([self.piece(event) async for event in response[self.events]])
            if "body" not in response:
                return self.text(response)
            async with response["body"] as body:
                return self.text(json.loads(await body.read()))

    def text(self, response):
        return response["output"]["message"]["content"][0]["text"]

    def piece(self, event):
        return event.get("contentBlockDelta", {}).get("delta", {}).get("text", "")


class Invoke(Converse):
    methods, events = ("invoke_model", "invoke_model_with_response_stream"), "body"

    def request(self, results, cap):
        messages = [{"role": "user", "content": "Hi"}]
        for id, result in enumerate(results):
            messages.append({"role": "assistant", "content": [{"type": "tool_use", "id": f"t{id}", "input": {}}]})
            block = {"type": "tool_result", "tool_use_id": f"t{id}", "content": result}
            messages.append({"role": "user", "content": [block]})
        body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": cap or 200, "messages": messages}
        return {"modelId": self.model, "body": json.dumps(body)}

    def text(self, response):
        return response["content"][0]["text"]

    def piece(self, event):
        return json.loads(event["chunk"]["bytes"]).get("delta", {}).get("text", "")
