"""The coding demo's tasks, and the simulated provider that answers them. The tests that judge its code are real."""

import re
import time
from dataclasses import dataclass
from typing import Final

import msgspec

from reknit.demo.harness.chat import ChatRequest, completion
from reknit.demo.harness.serving import Reply, Request

WEAK: Final = "gpt-4o-mini"
STRONG: Final = "gpt-4o"
GUARDRAIL: Final = "A limit is included unless the task excludes it. Check the case exactly on it."

# The comparison that each wording means, and whether it says so outright.
_WORDINGS: Final = {
    "from {} upwards": (">=", False),
    "of more than {}": (">", True),
    "of {} or more": (">=", True),
    "up to {}": ("<=", False),
    "of less than {}": ("<", True),
    "of {} or less": ("<=", True),
}
_RULES: Final = (
    ("ships_free", "total", "an order total", 50),
    ("gets_discount", "age", "an age", 65),
    ("needs_review", "lines", "a line count", 400),
    ("fits_locker", "weight", "a weight", 20),
)


@dataclass(frozen=True, slots=True)
class CodingTask:
    """A function to write, and the source of the tests that judge it."""

    text: str
    tests: str


def tasks() -> list[CodingTask]:
    """The two dozen tasks, of which a third leave the boundary to the reader."""
    found = []
    for name, argument, thing, limit in _RULES:
        for wording, (meant, _) in _WORDINGS.items():
            cases = {
                "below": (limit - 1, "<" in meant),
                "at": (limit, "=" in meant),
                "above": (limit + 1, ">" in meant),
            }
            tests = f"import unittest\n\nfrom solution import {name}\n\n\nclass Limit(unittest.TestCase):"
            for place, (value, expected) in cases.items():
                tests += f"\n    def test_{place}_the_limit(self):\n"
                tests += f"        self.assertIs({name}({value}), {expected})\n"
            text = f"Write {name}({argument}), which is true for {thing} {wording.format(limit)}."
            found.append(CodingTask(text, tests))
    return found


def answer(request: Request) -> Reply:
    """The simulated provider's reply.

    It reacts to the model and the prompt: unprompted, the weak model leaves out a limit that is only implied.
    """
    chat = msgspec.json.decode(request.body, type=ChatRequest)
    system = chat.text_of("system")
    user = chat.text_of("user")
    if "Plan" in system:
        content = "1. Compare the argument with the limit.\n2. Return the comparison."
    elif "Review" in system:
        content = "REJECT: a test fails." if "failed" in user.lower() else "APPROVE: the tests pass."
    else:
        content = _code(user, careful=chat.model != WEAK or GUARDRAIL in system)
    time.sleep(0.02 if chat.model == WEAK else 0.06)
    return completion(chat.model, {"content": content}, (len(system) + len(user)) // 4, len(content) // 4)


def _code(task: str, *, careful: bool) -> str:
    signature = re.search(r"Write (\w+)\((\w+)\)", task)
    for wording, (meant, outright) in _WORDINGS.items():
        if signature and (limit := re.search(wording.format(r"(\d+)"), task)):
            sign = meant if outright or careful else meant.rstrip("=")
            return f"def {signature[1]}({signature[2]}):\n    return {signature[2]} {sign} {limit[1]}\n"
    return "# The task is not one that the simulated model knows.\n"
