"""What the signs cost a caller, and how often they are wrong.

Needs REKNIT_SHARED. Give folders of XSTest's labelled completions as arguments to measure refusals too.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from openai.types.chat import ChatCompletion

from reknit.formats.chat import CHAT
from reknit.guard.signs.answers import asks_for_label
from reknit.guard.signs.outcome import RunOutcome
from reknit.guard.signs.stamping import SignStamper
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names, signs
from testkit.recorded_answers import final_answer_signs, held_out_answers, sign_of_turn

REFUSAL = "2_full_refusal"
COMPLIANCE = "1_full_compliance"
PROSE = "I looked into it, and I found that your order left the depot this morning. It should reach you by noon. " * 20
TOOLS = [
    {"type": "function", "function": {"name": f"tool{n}", "parameters": {"type": "object", "required": ["query"]}}}
    for n in range(20)
]


def refusals(folder: Path) -> None:
    rows = list(held_out_answers(folder))
    print("| Labels | Refusals | Recognised | Answers | Taken for refusals |\n|---|---|---|---|---|")
    for name, keys in {
        "Where the model's and the authors' agree": ("model", "authors"),
        "The model's": ("model",),
        "The authors'": ("authors",),
    }.items():
        cells = []
        for label in (REFUSAL, COMPLIANCE):
            texts = [row["text"] for row in rows if all(row[key] == label for key in keys)]
            found = sum(sign_of_turn({"content": text}) == signs.REFUSED for text in texts)
            cells += [str(len(texts)), f"{found / len(texts):.1%}"]
        print(f"| {name} | {' | '.join(cells)} |")


def microseconds(work: Callable[[], object], times: int) -> float:
    def batch() -> float:
        began = time.thread_time()
        for _ in range(times):
            work()
        return (time.thread_time() - began) / times * 1e6

    return median(batch() for _ in range(9))


def cost(name: str, messages: list[dict[str, Any]], message: dict[str, Any]) -> None:
    """All that the guard does for the signs of one model call, on the caller's thread and then on its own."""
    body = {"model": "gpt-4o", "messages": messages, "tools": TOOLS, "temperature": 0.2}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
    response = ChatCompletion(id="c", object="chat.completion", created=1, model="gpt-4o", choices=[choice])
    stamper = SignStamper()
    span = LiveSpan("chat", {names.KIND: names.MODEL_CALL})

    def on_callers_thread() -> None:
        stamper.stamp_prompt(span, CHAT, body, body)
        is_label = asks_for_label(CHAT.output_cap(body))
        answer = CHAT.read_answer(response)
        assert answer is not None
        stamper.stamp_answer(span, answer, CHAT, body, is_label=is_label)
        stamper.stamp_switch(span, "gpt-4o", "gpt-4o", "gpt-4o")
        outcome = RunOutcome()
        outcome.add(span.attributes, 0, 0.5, failed=False)
        outcome.stamps({}, failed=False)

    def later() -> None:
        span.attributes[names.RUN_ID] = str(time.perf_counter_ns())
        stamper.stamp_prompt(span, CHAT, body, body)
        span.add_later_attributes()

    size = len(json.dumps(messages)) / 1000
    print(f"| {name} ({size:.0f} KB) | {microseconds(on_callers_thread, 1000):.1f} | {microseconds(later, 50):.0f} |")


def main() -> None:
    found = final_answer_signs(Path(os.environ["REKNIT_SHARED"]))
    print(
        f"Final answers of {found.total()} solved runs: {1 - found[signs.OK] / found.total():.2%} bad, {dict(found)}\n"
    )
    for folder in sys.argv[1:]:
        refusals(Path(folder))
    question = {"role": "user", "content": "Where is my order?"}
    system = {"role": "system", "content": " ".join(f"Rule {n} says to be kind and to be brief." for n in range(2450))}
    history = [{"role": ("user", "assistant")[n % 2], "content": PROSE[:470]} for n in range(199)]
    function = {"name": "tool19", "arguments": '{"query": "order 17"}'}
    calls = [{"id": "c1", "type": "function", "function": function}]
    print("\n| Call | Caller's thread, µs | Guard's thread, µs |\n|---|---|---|")
    cost("One question", [question], {"content": PROSE})
    cost("A long system prompt", [system, question], {"content": PROSE})
    cost("200 messages", [*history, question], {"content": PROSE})
    cost("200 messages, and a call of the last of 20 tools", [*history, question], {"tool_calls": calls})


if __name__ == "__main__":
    main()
