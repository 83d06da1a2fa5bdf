"""Replay public agents' conversations through the gateway's run tracker, interleaved and with no header."""

import gzip
import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from reknit.formats.turns import CHAT_TURNS
from reknit.gateway.conversations import History
from reknit.gateway.identity import Identity
from reknit.gateway.runs import RunTracker
from reknit.guard.state import GuardState, Settings


@dataclass
class Placement:
    conversations: int
    calls: int
    right_run: float  # the share of calls whose run holds all the calls of their true run, and no other
    right_session: float


def recorded_conversations(shared):
    """Each run's messages in OpenAI's chat format, as its agent saw them."""
    data = shared / "data"
    files = [*sorted(data.glob("tau*_bench/*.jsonl.gz")), data / "agentdojo/benign.jsonl.gz"]
    for path in [*files, data / "agentdojo/attacked.jsonl.gz"]:
        with gzip.open(path) as lines:
            for record in (json.loads(line)["record"] for line in lines):
                yield list(_chat_messages(record.get("traj") or record["messages"]))


def _chat_messages(messages):
    unanswered = []
    for message in messages:
        content = message.get("content")
        content = content if isinstance(content, str | None) else json.dumps(content)
        if message["role"] == "assistant":
            unanswered = [_chat_call(call) for call in message.get("tool_calls") or ()]
            yield {"role": "assistant", "content": content, **({"tool_calls": list(unanswered)} if unanswered else {})}
        elif message["role"] != "tool":
            unanswered = []
            if content:  # a simulated user's own tool calls are not shown to the agent
                yield {"role": message["role"], "content": content}
        elif unanswered:
            yield {"role": "tool", "tool_call_id": unanswered.pop(0)["id"], "content": content or message.get("error")}


def _chat_call(call):
    function = call.get("function")
    if not isinstance(function, dict):
        arguments = json.dumps(call.get("arguments") or call.get("args") or {})
        function = {"name": call.get("name") or function, "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _steps(tracker, messages, number, placed):
    """It yields before each request and before each answer, so that calls overlap."""
    run = 0
    for place, message in enumerate(messages):
        if message["role"] != "assistant" or not place or messages[place - 1]["role"] == "assistant":
            continue
        yield
        visit = tracker.enter(Identity(), History(CHAT_TURNS, {"messages": messages[:place]}))
        placed.append(((number, run), visit.frame.run.id, number, visit.frame.run.session))
        yield
        tracker.answered(visit, CHAT_TURNS.as_answer([message]))
        run += "tool_calls" not in message


def replay(conversations, at_once=50, seed=0):
    """The conversations start in the order given, which in the data sets puts the trials of one task side by side."""
    chance = random.Random(seed)
    tracker = RunTracker(GuardState(Settings(), clock=lambda: 0.0), tool_timeout=600)
    placed = []
    waiting = [_steps(tracker, messages, number, placed) for number, messages in enumerate(conversations)][::-1]
    total = len(waiting)
    active = []
    while waiting or active:
        while waiting and len(active) < at_once:
            active.append(waiting.pop())
        steps = chance.choice(active)
        if next(steps, "ended") == "ended":
            active.remove(steps)
    runs = [(true_run, run) for true_run, run, _, _ in placed]
    sessions = [(number, session) for _, _, number, session in placed]
    return Placement(total, len(placed), _share_right(runs), _share_right(sessions))


def _share_right(pairs):
    counts = Counter(pairs)
    given = defaultdict(set)
    meant = defaultdict(set)
    for true, found in counts:
        given[true].add(found)
        meant[found].add(true)
    return sum(n for (true, found), n in counts.items() if len(given[true]) == len(meant[found]) == 1) / len(pairs)
