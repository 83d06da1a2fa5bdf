"""A support agent that knows nothing of Reknit. It finds its provider in OPENAI_BASE_URL and OPENAI_API_KEY."""

import itertools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Final

import openai

MODEL: Final = "gpt-4o"
_TOOLS: Final[Any] = [{"type": "function", "function": {"name": "find_order", "parameters": {"type": "object"}}}]


def answer(client: openai.OpenAI, order: int) -> None:
    """Answer one customer, calling tools for as long as the model asks."""
    messages: list[Any] = [{"role": "user", "content": f"Where is order {order}?"}]
    with suppress(openai.APIError):  # the customer gets no answer
        while True:
            message = client.chat.completions.create(model=MODEL, messages=messages, tools=_TOOLS).choices[0].message
            if not message.tool_calls:
                return
            result = json.dumps({"order": order, "status": "shipped"})
            messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}]


def main(rate: float) -> None:
    """Answer so many customers a second."""
    with openai.OpenAI(max_retries=0) as client, ThreadPoolExecutor(16) as pool:
        for order in itertools.count(1001):
            pool.submit(answer, client, order)
            time.sleep(1 / rate)


if __name__ == "__main__":
    main(float(sys.argv[1]))
