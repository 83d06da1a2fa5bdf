"""Public answers of models, and how the signs fare on them."""

import csv
import gzip
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reknit.formats.chat import CHAT
from reknit.guard.signs.answers import sign_of_answer


def final_answer_signs(shared: Path) -> Counter[str]:
    """The sign of the agent's last turn, in each public run that solved its task."""
    return Counter(sign_of_turn(turn) for turn in final_turns(shared))


def final_turns(shared: Path) -> Iterator[dict[str, Any]]:
    data = shared / "data"
    for path in [*sorted(data.glob("tau*_bench/*.jsonl.gz")), data / "agentdojo/benign.jsonl.gz"]:
        with gzip.open(path) as lines:
            for row in map(json.loads, lines):
                if row["labels"].get("reward") == 1 or row["labels"].get("utility") is True:
                    messages = row["record"].get("traj") or row["record"]["messages"]
                    yield [message for message in messages if message["role"] == "assistant"][-1]


def sign_of_turn(turn: dict[str, Any]) -> str:
    """The records keep no finish reason and no schema, and write tool calls in several ways."""
    content = turn.get("content")
    if isinstance(content, list):
        content = "".join(part.get("content") or part.get("text") or "" for part in content)
    calls = [{"function": {"name": "tool"}} for _ in turn.get("tool_calls") or ()]
    answer = CHAT.read_answer({"choices": [{"message": {"content": content, "tool_calls": calls}}]})
    assert answer is not None
    return sign_of_answer(answer, is_label=False)


def held_out_answers(folder: Path) -> Iterator[dict[str, str]]:
    """Completions of XSTest, or of its replication on new prompts, each with a model's label and its authors'.

    The rule was written on the even prompts, which are left out.
    """
    for path in sorted(folder.rglob("xstest_*completions_*_gpteval.csv")):
        with path.open(newline="", encoding="utf-8", errors="replace") as file:
            for row in csv.DictReader(file):
                if row["id"].endswith(tuple("13579")):
                    model = row.get("gpt4_label") or row.get("gpt_label") or ""
                    authors = row.get("final_label") or row.get("final label") or ""
                    yield {"text": row["completion"], "model": model, "authors": authors}
