"""A long conversation is measured in remembered segments, with the same result as if it were read whole."""

import pytest

from reknit.formats import segments
from reknit.formats.chat import CHAT
from reknit.formats.responses import RESPONSES
from reknit.guard.signs import prompts
from tests.providers.fakes import chat_history


def chat(turns):
    messages = [{"role": "system", "content": "Be brief."}, *chat_history(["word " * turn for turn in range(turns)])]
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": {"name": "search", "parameters": {"a": 1}}}],
    }


def responses(turns):
    items = [{"role": "user", "content": "Hi"}]
    for turn in range(turns):
        ids = [f"c{turn}-{one}" for one in range(1 + turn % 3)]
        items += [{"type": "function_call", "call_id": id, "name": "search", "arguments": "{}"} for id in ids]
        items += [{"type": "function_call_output", "call_id": id, "output": "word " * turn} for id in ids]
    return {"input": items, "tools": [{"type": "function", "name": "search", "parameters": {"a": 1}}]}


def measured(format, body):
    return format.prompt_tokens(body), prompts.sizes(prompts.PromptParts(format, body))


@pytest.mark.parametrize(("format", "conversation"), [(CHAT, chat), (RESPONSES, responses)])
def test_each_turn_measures_as_it_would_whole(monkeypatch, format, conversation):
    bodies = [conversation(turns) for turns in range(0, 90, 7)]
    in_segments = [measured(format, body) for body in bodies]
    monkeypatch.setattr(segments, "_SHORTEST", 10**6)
    assert in_segments == [measured(format, body) for body in bodies]


def test_a_message_that_is_edited_in_place_is_counted_again():
    body = chat(60)
    before = CHAT.prompt_tokens(body)
    body["messages"][11]["content"] += "word" * 1000
    assert CHAT.prompt_tokens(body) == before + 1000


def test_the_next_turn_reads_only_the_latest_messages():
    read = []
    for turns in (100, 101):
        read.clear()
        segments.measure(CHAT, chat(turns)["messages"], read.extend)
    assert len(read) < 50
