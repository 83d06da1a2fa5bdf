"""The same small agent on each format. It calls a tool for as long as the model asks, and gives the answer."""

import json

import anthropic
import httpx2
import openai

from testkit.gateway.serving import TOKEN

CHAT = "/support/main/chat/completions"
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
MOST_TURNS = 30


def hello(*more, **options):
    return {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}, *more], **options}


def openai_client(gateway, **options):
    http = httpx2.Client(verify=False, trust_env=False)
    return openai.OpenAI(base_url=f"{gateway.url}/support/main", api_key=TOKEN, http_client=http, **options)


def chat(gateway, stream, result="Found it.", *, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": "user", "content": "Hello"}]
    options = {"model": "gpt-4o", "tools": [{"type": "function", "function": {"name": "search", "parameters": SCHEMA}}]}
    with openai_client(gateway) as client:
        for _ in range(MOST_TURNS):
            reply = client.chat.completions.create(messages=messages, stream=stream, tool_choice="auto", **options)
            message = [*reply][0].choices[0].delta if stream else reply.choices[0].message  # noqa: RUF015
            if not message.tool_calls:
                return message.content
            messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}]
    return None


def responses(gateway, stream, result="Found it.", *, held=False):
    items = [{"role": "user", "content": "Hello"}]
    options = {"model": "gpt-4o", "tools": [{"type": "function", "name": "search", "parameters": SCHEMA}]}
    with openai_client(gateway) as client:
        for _ in range(MOST_TURNS):
            reply = client.responses.create(input=items, stream=stream, **options)
            reply = [*reply][-1].response if stream else reply
            (item,) = reply.output
            if item.type == "message":
                return reply.output_text
            output = {"type": "function_call_output", "call_id": item.call_id, "output": result}
            items = [output] if held else [*items, item, output]
            options |= {"previous_response_id": reply.id} if held else {}
    return None


def held_responses(gateway, stream, result="Found it."):
    return responses(gateway, stream, result, held=True)


def messages(gateway, stream, result="Found it."):
    history = [{"role": "user", "content": "Hello"}]
    options = {"model": "claude-haiku-4-5", "max_tokens": 200, "tools": [{"name": "search", "input_schema": SCHEMA}]}
    own = {"api_key": "sk-own-0123456789", "default_headers": {"Reknit-Token": TOKEN}}
    http = httpx2.Client(verify=False, trust_env=False)
    with anthropic.Anthropic(base_url=f"{gateway.url}/support/own", http_client=http, **own) as client:
        for _ in range(MOST_TURNS):
            if stream:
                with client.messages.stream(messages=history, **options) as events:
                    (block,) = events.get_final_message().content
            else:
                (block,) = client.messages.create(messages=history, **options).content
            if block.type == "text":
                return block.text
            answer = {"type": "tool_result", "tool_use_id": block.id, "content": result}
            history += [{"role": "assistant", "content": [block]}, {"role": "user", "content": [answer]}]
    return None


def gemini(gateway, stream, result="Found it."):
    method = "streamGenerateContent?alt=sse" if stream else "generateContent"
    body = {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}
    body["tools"] = [{"functionDeclarations": [{"name": "search", "parameters": SCHEMA}]}]
    for _ in range(MOST_TURNS):
        reply = gateway.http.post(f"/support/main/models/gemini-2.5-flash:{method}", json=body).raise_for_status()
        content = json.loads(reply.text.removeprefix("data: "))["candidates"][0]["content"]
        if "text" in content["parts"][0]:
            return content["parts"][0]["text"]
        answer = {"functionResponse": {"name": "search", "response": {"output": result}}}
        body["contents"] += [content, {"role": "user", "parts": [answer]}]
    return None


AGENTS = [chat, responses, held_responses, messages, gemini]
