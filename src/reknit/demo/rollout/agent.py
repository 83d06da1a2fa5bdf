"""A support agent with two versions of its prompt. It scores each answer by whether it gives the order's status."""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import openai

import reknit

SERVICE: Final = "support"
MODEL: Final = "gpt-4o"
STATUS: Final = "shipped"
PROMPTS: Final = {"v1": "Tell the customer their order's status.", "v2": "Answer in five words or fewer."}


def answer(client: openai.OpenAI, order: int) -> None:
    """Answer one customer."""
    with reknit.run("answer", session=f"customer-{order}") as run:
        messages: list[Any] = [
            {"role": "system", "content": reknit.prompt("answer", PROMPTS, current="v1")},
            {"role": "user", "content": f"Where is order {order}?"},
        ]
        reply = client.chat.completions.create(model=MODEL, messages=messages).choices[0].message.content
        run.score("helpful", STATUS in (reply or ""))


def main(rate: float) -> None:
    """Answer so many customers a second."""
    reknit.init(service=SERVICE)
    with openai.OpenAI(max_retries=0) as client, ThreadPoolExecutor(8) as pool:
        for order in itertools.count(1001):
            pool.submit(answer, client, order)
            time.sleep(1 / rate)


if __name__ == "__main__":
    main(float(sys.argv[1]))
