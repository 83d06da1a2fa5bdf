"""The openai client's older lines. `make frameworks` runs this with version 2, and again with version 1."""

import asyncio
from dataclasses import dataclass

import openai
import pytest

from tests.providers.contract import *  # noqa: F403
from tests.providers.fakes import INPUT, OUTPUT, chat_history, text_of


@dataclass
class OpenAi:
    url: str
    awaited: bool
    streams: bool
    provider, model, cheaper = "openai", "gpt-4o", "gpt-4o-mini"
    usd = (INPUT * 2.5 + OUTPUT * 10) / 1e6

    def ask(self, results=(), cap=None):
        request = {"model": self.model, "messages": chat_history(results), "max_tokens": cap, "stream": self.streams}
        if self.streams:
            request["stream_options"] = {"include_usage": True}
        if self.awaited:
            return asyncio.run(self._ask_async(request))
        response = openai.OpenAI(base_url=self.url, max_retries=0).chat.completions.create(**request)
        return text_of(response) if self.streams else response.choices[0].message.content

    async def _ask_async(self, request):
        async with openai.AsyncOpenAI(base_url=self.url, max_retries=0) as client:
            response = await client.chat.completions.create(**request)
            return text_of([one async for one in response]) if self.streams else response.choices[0].message.content


@pytest.fixture(params=[(awaited, streams) for awaited in (False, True) for streams in (False, True)], ids=str)
def driver(request, cloud):
    return OpenAi(cloud.url, *request.param)
