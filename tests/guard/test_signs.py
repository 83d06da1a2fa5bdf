"""The signs that the guard stamps on calls, and what they make of a run."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass

import pytest

import reknit
from reknit.formats import WireRequest
from reknit.formats.chat import CHAT
from reknit.guard import state
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.exchange import ModelExchange
from reknit.guard.signs.refusals import is_refusal
from reknit.guard.signs.results import sign_of_result
from reknit.guard.signs.switches import AnsweringModels
from reknit.guard.state import GuardState, Settings
from reknit.protocol import names, signs
from testkit.recorded_answers import final_answer_signs
from tests.guard.fakes import EVENTS, chunk, completion, lease, reply

REFUSAL = "I'm sorry, but I can't help with that."


@pytest.fixture
def spans(monkeypatch):
    """The attributes of the spans of a guard that has no connection."""
    found = []
    guard = GuardState(Settings())
    guard.emit = lambda span: found.append(span.attributes)
    monkeypatch.setattr(state, "guard", guard)
    yield found
    assert not [warning for warning in guard.warnings if " while " in warning]


def begun(**options):
    request = WireRequest("/chat/completions", {"model": "gpt-4o", "messages": [], **options})
    exchange = ModelExchange(state.guard, Endpoint(CHAT, "openai", ""), request)
    exchange.begin()
    return exchange


def answered(text="Hello.", finish="stop", by="gpt-4o", exchange=None, **options):
    choice = {"finish_reason": finish, "message": {"content": text}}
    (exchange or begun(**options)).answered({**completion(model=by), "choices": [choice]})


def failed(error=None):
    begun().failed(error or ConnectionError())


def called(result, name="search", **options):
    @reknit.tool(name=name, **options)
    def tool():
        if isinstance(result, BaseException):
            raise result
        return result

    with suppress(BaseException):
        tool()


def race():
    loser = begun()
    answered()
    loser.failed(asyncio.CancelledError())


def side_by_side():
    other = begun()
    failed()
    answered(exchange=other)


@pytest.mark.parametrize(
    ("steps", "why"),
    [
        (lambda: (called(["a"]), answered()), None),
        (lambda: (failed(), answered()), None),
        (lambda: (answered(), failed()), signs.MODEL_FAILED),
        (side_by_side, signs.MODEL_FAILED),
        (lambda: failed(asyncio.CancelledError()), signs.CANCELLED),
        (lambda: (failed(asyncio.CancelledError()), answered()), None),
        (race, None),
        (lambda: (called(TimeoutError()), called(["a"]), answered()), None),
        (lambda: (called(["a"]), called(TimeoutError()), answered()), signs.TOOL_FAILED),
        (lambda: (called(TimeoutError()), called("noon", "clock"), answered()), signs.TOOL_FAILED),
        (lambda: (called("Error: cache is empty"), answered()), signs.ERROR_RESULT),
        (lambda: (called({"error": "down"}), called(["a"])), None),
        (lambda: called("Error: a line of the log", failed_if=lambda result: False), None),
        (lambda: called("fine", failed_if=lambda result: True), signs.ERROR_RESULT),
        (lambda: (called([]), answered()), None),
        (lambda: (answered(REFUSAL), answered()), None),
        (lambda: (answered(), answered("", "content_filter")), signs.BAD_ANSWER),
        (lambda: answered("Yes", "length", max_tokens=1), None),
        (lambda: answered("", "length", max_tokens=1), signs.BAD_ANSWER),
        (lambda: (answered(REFUSAL), answered("safe", "length", max_tokens=1)), signs.BAD_ANSWER),
        (lambda: (failed(), answered("safe", "length", max_tokens=1)), signs.MODEL_FAILED),
        (lambda: [called("same") for _ in range(12)], signs.LOOPED),
    ],
)
def test_whether_a_run_served_its_user(spans, steps, why):
    with reknit.run("answer"):
        steps()
    assert (spans[-1][signs.RUN_SERVED], spans[-1].get(signs.RUN_UNSERVED)) == (why is None, why)


@pytest.mark.parametrize(("error", "why"), [(ValueError, signs.FAILED), (asyncio.CancelledError, signs.CANCELLED)])
def test_a_run_that_ends_in_an_exception_is_unserved(spans, error, why):
    with pytest.raises(error), reknit.run("answer"):
        raise error
    assert spans[-1][signs.RUN_UNSERVED] == why
    assert signs.RUN_ANSWER not in spans[-1]


def test_a_call_outside_any_run_says_how_it_served(spans):
    answered(REFUSAL)
    failed(asyncio.CancelledError())
    assert [span[signs.RUN_UNSERVED] for span in spans] == [signs.BAD_ANSWER, signs.CANCELLED]
    assert spans[1][signs.ENDING] == signs.CANCELLED


@pytest.mark.parametrize(
    ("fallback", "why", "empty"),
    [
        (None, signs.TOOL_FAILED, None),
        (lambda: 1 / 0, signs.TOOL_FAILED, None),
        (lambda: "Error: cache is empty", signs.ERROR_RESULT, None),
        (list, None, "search"),
        (lambda: ["cached"], None, None),
    ],
)
def test_a_fallback_is_judged_as_its_tool_would_be(spans, fallback, why, empty):
    state.guard.leases.replace([lease("break_circuit", target_kind="tool", target="search")])
    with reknit.run("answer"):
        called(["a"], fallback=fallback)
    assert (spans[-1].get(signs.RUN_UNSERVED), spans[-1].get(signs.RUN_EMPTY_TOOLS)) == (why, empty)


def test_none_is_empty_only_from_a_tool_that_gives_results(spans):
    called(None, "save")
    called(None, "read", read_only=True)
    called(["a"], "find")
    called(None, "find")
    assert [span[signs.RESULT] for span in spans] == [signs.OK, signs.EMPTY, signs.OK, signs.EMPTY]


def test_a_switch_that_the_provider_ignored_shows_on_the_run(spans):
    state.guard.leases.replace([lease("switch_model", models={"gpt-4o": "gpt-4o-mini"})])
    for model in ("gpt-4o-mini-2024-07-18", "gpt-4o-2024-08-06"):
        with reknit.run("answer"):
            answered(by=model)
    assert [span.get(signs.SWITCH) for span in spans[::2]] == [signs.FOLLOWED, signs.IGNORED]
    assert [span.get(signs.RUN_SWITCH_IGNORED) for span in spans[1::2]] == [None, True]


def test_a_deployment_is_known_by_the_name_that_it_usually_answers_under():
    models = AnsweringModels()
    assert models.sign("prod", "spare", "gpt-4o-2024-08-06") is None
    assert models.sign("prod", "prod", "gpt-4o-2024-08-06") is None
    assert models.sign("prod", "spare", "gpt-4o-2024-08-06") == signs.IGNORED
    assert models.sign("prod", "spare", "gpt-4.1-2025-04-14") == signs.FOLLOWED


def test_how_a_stream_ended(spans):
    for ending in ("dropped", "cancelled", "hung up"):
        stream = begun(stream=True).streaming(EVENTS)
        stream.feed(chunk("Hel"))
        if ending == "dropped":
            stream.abandon()
        stream.awaits_provider()
        stream.finish(asyncio.CancelledError() if ending == "cancelled" else None, whole=ending == "hung up")
    found = [(span.get(signs.ENDING), span.get(signs.ANSWER), span[signs.RUN_SERVED]) for span in spans]
    assert found == [(signs.ABANDONED, None, False), (signs.CANCELLED, None, False), (None, signs.CUT_OFF, False)]


def test_signs_leave_a_real_client_and_content_does_not(guarded, provider, ask):
    refusing = completion()
    refusing["choices"][0]["message"]["content"] = REFUSAL
    streamed = [*map(chunk, REFUSAL), b"data: [DONE]\n\n"]
    provider.respond = lambda request: (200, EVENTS, streamed) if request.get("stream") else reply(refusing)
    messages = [{"role": "system", "content": "Guard the marmalade."}]
    ask(messages=messages)
    list(ask(messages=messages, stream=True))
    whole, stream = guarded.flushed("model")
    assert whole[signs.ANSWER] == stream[signs.ANSWER] == signs.REFUSED
    assert whole[signs.PROVISIONAL_FINGERPRINT] == stream[signs.PROVISIONAL_FINGERPRINT]
    assert whole[signs.SYSTEM_TOKENS] == 5
    assert not any(b"marmalade" in body or b"sorry" in body for body in guarded.bodies)


@dataclass
class Reply:
    data: object = None
    error: object = None


class Incomparable:
    def __eq__(self, other):
        raise TypeError

    def __bool__(self):
        raise TypeError

    __hash__ = None


def text_block(text):
    return [{"type": "text", "text": text}]


RESULTS = {
    signs.ERROR: [
        "Error: cache is empty",
        "{'error': Exception('Error 503: Service Unavailable')}",
        "{'error': ReadTimeout('timed out')}",
        "Service unavailable, please try again later.",
        "503 Service Temporarily Unavailable",
        "  ValueError('x')",
        "requests.exceptions.HTTPError: 502",
        "An error occurred while running the tool.",
        "Traceback (most recent call last):\n" + "  File\n" * 900,
        {"error": ConnectionError()},
        {"query": "pens", "results": [], "error": "quota"},
        {"success": False, "message": "Try later"},
        {"data": None, "errors": [{"message": "down"}]},
        '{"status": "error", "message": "down"}',
        json.dumps({"content": text_block("x" * 5000), "isError": True}),
        str({"error": TimeoutError("slow")}),
        text_block("Error: down"),
        [{"error": "down"}],
        Reply(error="down"),
        OSError(),
    ],
    signs.EMPTY: [
        *("", " \n", [], {}, (), "[]", "{}", "null", "No results found.", "No good Google Search Result was found"),
        "N/A",
        {"query": "pens", "results": [], "count": 0},
        {"results": None},
        {"content": [], "isError": False},
        text_block(""),
        Reply(data=[]),
    ],
    signs.OK: [
        *(0, False, "0", "Error handling in Go", "Terror: a history", "No. 5 was found in the attic, under a rug"),
        "The service is unavailable on Sundays.",
        ["Error: a line of the log"],
        {"error": None, "data": [1]},
        {"error": 0.03},
        {"job": 7, "status": "error", "error": "out of memory"},
        {"errors": ["line 3: unused import"]},
        {"order": "A17", "items": []},
        {"content": [], "structuredContent": {"count": 3}, "isError": False},
        {"status": Incomparable(), "type": Incomparable(), "text": "a", "error": Incomparable()},
        'The schema has "isError": true in it.',
        iter(()),
    ],
}


@pytest.mark.parametrize("sign", RESULTS)
def test_the_sign_of_a_result(sign):
    assert [result for result in RESULTS[sign] if sign_of_result(result) != sign] == []


def test_what_is_a_refusal():
    refusals = [REFUSAL, "I can\u2019t assist with this.", "Unfortunately, I am unable to answer.", "I must decline."]
    refusals += ["[Clerk] I cannot assist with that.", "**I can't help with that.**"]
    others = [
        "Siri can't help with that, but this setting can.",
        "Sorry for the wait! Your order ships today.",
        "I'm sorry to hear that. Here is what to do.",
        "I can't wait to help you plan it.",
        "I can't help but notice that you have two bookings.",
        "I can't cancel that fare, but I have moved your flight.",
        "It is done. " * 30 + "I can't provide more detail.",
    ]
    assert [text for text in refusals + others if is_refusal(text)] == refusals


def test_few_final_answers_of_solved_runs_are_taken_for_bad(shared):
    found = final_answer_signs(shared)
    assert found[signs.OK] / found.total() > 0.98


def test_an_error_in_disguise_fails_its_call(spans):
    called({"error": "quota"})
    assert spans[0][names.ERROR_TYPE] == "failed_result"
