import copy
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.formats import FORMATS, WireRequest
from reknit.formats.chat import CHAT
from reknit.formats.messages import MESSAGES
from reknit.formats.responses import RESPONSES
from reknit.formats.trimming import trim

SYSTEM = {"role": "system", "content": "Be brief. " * 20}


def say(role, words, mark=""):
    return {"role": role, "content": f"{mark} " + "word " * words}


def use_tools(format, ids, words):
    result = "data " * words
    if format == "chat":
        calls = [{"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}} for id in ids]
        results = [{"role": "tool", "tool_call_id": id, "content": result} for id in ids]
        return [{"role": "assistant", "tool_calls": calls}, *results]
    if format == "messages":
        return [
            {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in ids]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result} for id in ids]},
        ]
    return [
        {"type": "reasoning", "id": ids[0], "summary": []},
        *({"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"} for id in ids),
        *({"type": "function_call_output", "call_id": id, "output": result} for id in ids),
    ]


@given(
    format=st.sampled_from(["chat", "messages", "responses"]),
    turns=st.lists(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 900)), max_size=3), min_size=1, max_size=6),
    limit=st.integers(400, 4000),
)
def test_at_any_cut_calls_keep_their_results_and_the_request_stays(format, turns, limit):
    history, ids = [SYSTEM], []
    for turn, steps in enumerate(turns):
        history += [say("assistant", 30)] * bool(turn) + [say("user", 20, f"question-{turn}")]
        for step, (calls, words) in enumerate(steps):
            ids += (new := [f"<{turn}.{step}.{call}>" for call in range(calls)])
            history += use_tools(format, new, words)
    format = FORMATS[format]
    body = {"model": "m", format.history_key: history}
    original = copy.deepcopy(body)

    trimmed = trim(format, body, limit)
    kept = trimmed[format.history_key]
    assert body == original
    assert format.prompt_tokens(trimmed) <= limit
    assert kept[0] == SYSTEM
    assert kept[1]["content"].startswith("question-")
    assert f"question-{len(turns) - 1}" in str(kept)
    assert all(str(kept).count(id) in (0, str(history).count(id)) for id in ids)
    assert not turns[-1] or ids[-1] in str(kept)


def test_thirty_turns_are_cut_rarely_so_the_prefix_survives():
    history, sent = [SYSTEM], []
    for turn in range(30):
        history.append(say("user", 80, turn))
        sent.append(trim(CHAT, {"messages": history[:]}, 3000)["messages"])
        history.append(say("assistant", 80))
    assert 1 <= sum(later[: len(earlier)] != earlier for earlier, later in pairwise(sent)) <= 3


def test_one_huge_document_is_shortened_and_the_conversation_kept():
    history = [SYSTEM, say("user", 9), say("assistant", 9), say("user", 90_000, "report"), say("user", 5, "Why?")]
    kept = trim(CHAT, {"messages": history}, 2000)["messages"]
    assert [*kept[:3], kept[4]] == [*history[:3], history[4]]
    assert kept[3]["content"].startswith("report")


@pytest.mark.parametrize("text", ["word " * 9000, "深さ" * 9000])
def test_a_bare_input_stays_a_string(text):
    trimmed = trim(RESPONSES, {"instructions": "Be brief.", "input": text}, 500)
    assert isinstance(trimmed["input"], str)
    assert 200 < RESPONSES.prompt_tokens(trimmed) <= 500


def test_emoji_are_cut_even_to_the_shortest_size():
    assert RESPONSES.prompt_tokens(trim(RESPONSES, {"input": "🙂" * 9000}, 10)) < 50


def test_a_screenshot_is_not_weighed_by_its_encoding():
    screenshot = {"type": "computer_screenshot", "image_url": "data:image/png;base64," + "A" * 900_000}
    assert RESPONSES.prompt_tokens({"input": [{"type": "computer_call_output", "output": screenshot}]}) < 2000


def test_a_picture_is_not_weighed_by_its_encoding_nor_a_system_prompt_cut():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 900_000}}
    for history in ([{"role": "user", "content": [picture]}], [say("system", 9000), say("user", 3)]):
        body = {"messages": history}
        assert trim(CHAT, body, 2000) is body


def test_a_switch_removes_what_is_bound_to_the_first_model():
    text, thought = {"type": "text", "text": "Hi"}, {"type": "thinking", "thinking": "Hm", "signature": "x"}
    body = {"thinking": {"type": "enabled"}, "messages": [{"role": "assistant", "content": [thought, text]}]}
    assert MESSAGES.switch(WireRequest("", body), "b").body == {
        "model": "b",
        "messages": [{"role": "assistant", "content": [text]}],
    }

    items = [{"type": "reasoning", "encrypted_content": "x"}, {"type": "function_call", "id": "fc", "call_id": "1"}]
    body = {"reasoning": {}, "text": {"verbosity": "low"}, "include": ["reasoning.encrypted_content"], "input": items}
    expected = {"model": "b", "text": {}, "include": [], "input": [{"type": "function_call", "call_id": "1"}]}
    assert RESPONSES.switch(WireRequest("", body), "b").body == expected
    assert "holds the conversation" in RESPONSES.switch_obstacle({"previous_response_id": "r1"}, None)
