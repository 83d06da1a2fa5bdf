"""A write that raised keeps its step, unless it is known not to have happened."""

import contextlib
import itertools
import socket
import urllib.error
import urllib.request

import fastapi
import httpx2
import openai
import pydantic
import pytest
import requests
from langchain_core.tools import StructuredTool, ToolException

import reknit
from reknit.guard import state
from reknit.guard.options import read_record
from tests.guard.fakes import Server

ONCE = reknit.Plan("Charge once", [reknit.Step("charge", times=1)])


def attempts(charge):
    """How many of three tries the plan let through."""
    with contextlib.suppress(reknit.PlanViolation), reknit.run("pay", plan=ONCE):
        for number in range(3):
            try:
                charge()
            except reknit.PlanViolation:
                return number
            except Exception:
                continue
        return 3
    return number


def bank(status, path="charge", **reply):
    client = httpx2.Client(transport=httpx2.MockTransport(lambda request: httpx2.Response(status, **reply)))
    return lambda: client.post(f"http://127.0.0.1/{path}").raise_for_status().json()["id"]


def unconnected(post):
    def charge():
        with socket.socket() as held:  # bound and not listening
            held.bind(("127.0.0.1", 0))
            post(f"http://127.0.0.1:{held.getsockname()[1]}")

    return charge


def after_handling(first, second):
    def charge():
        try:
            first()
        except Exception:
            second()

    return charge


def wrapped(inner):
    def charge():
        try:
            inner()
        except Exception as error:
            raise RuntimeError("the charge failed") from error

    return charge


def in_turn(*steps):
    def charge():
        for step in steps[:-1]:
            with contextlib.suppress(Exception):
                step()
        steps[-1]()

    return charge


def redirected():
    def answer(request):
        return httpx2.Response(303 if request.method == "POST" else 404, headers={"location": "/receipt"})

    client = httpx2.Client(transport=httpx2.MockTransport(answer), follow_redirects=True)
    client.post("http://127.0.0.1/charge").raise_for_status()


def own_status():
    raise fastapi.HTTPException(422)


def model_is_busy():
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: httpx2.Response(429, json={})))
    client = openai.OpenAI(base_url="http://127.0.0.1", api_key="none", http_client=http, max_retries=0)
    client.chat.completions.create(model="gpt-4o", messages=[])


def refused_inside():
    raise reknit.BudgetExceeded("a later call of the tool's own was refused")


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.post(url)


MAY_HAVE = {
    "an empty body": bank(200, text=""),
    "a missing key": bank(200, json={}),
    "500": bank(500),
    "524": bank(524),
    "a retry that conflicts": after_handling(bank(502), bank(409)),
    "a second way after a 404": after_handling(bank(404), bank(200, json={})),
    "a receipt that is not found": in_turn(bank(200), bank(404)),
    "a receipt that cannot be reached": in_turn(bank(200), unconnected(with_requests)),
    "a loop of tries": in_turn(bank(502), bank(429)),
    "a redirect to a missing page": redirected,
    "a status of the tool's own": own_status,
    "a model that is busy": model_is_busy,
    "a refusal inside the tool": refused_inside,
    "a TypeError inside the tool": lambda: len(1),
}
HAS_NOT = {
    "402": bank(402),
    "402 after signing in": in_turn(bank(200, "oauth/token"), bank(402)),
    "refused twice": in_turn(bank(429), unconnected(with_requests), bank(429)),
    "429, wrapped": wrapped(bank(429)),
    "httpx": unconnected(httpx2.Client(trust_env=False).post),
    "requests": unconnected(with_requests),
    "urllib": unconnected(urllib.request.build_opener(urllib.request.ProxyHandler({})).open),
}


@pytest.mark.parametrize("case", [*MAY_HAVE, *HAS_NOT])
def test_only_a_write_that_was_turned_away_may_be_tried_again(spans, case):
    assert attempts(reknit.tool(name="charge")((MAY_HAVE | HAS_NOT)[case])) == (1 if case in MAY_HAVE else 3)


def two_posts_by_urllib(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    in_turn(lambda: opener.open(url, b"charge").close(), lambda: opener.open(url, b"receipt"))()


def one_post_that_requests_retries(url):
    retry = requests.adapters.Retry(1, status_forcelist=[429, 502], allowed_methods=None)
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.post(url, b"charge").raise_for_status()


@pytest.mark.parametrize("post", [two_posts_by_urllib, one_post_that_requests_retries])
@pytest.mark.parametrize(("first", "tries"), [(502, 1), (429, 3)])
def test_a_refusal_says_nothing_of_the_request_before_it_on_a_real_connection(spans, post, first, tries):
    statuses = itertools.cycle([first, 409])
    server = Server()
    server.answer = lambda *request: (next(statuses), "text/plain", b"")
    with contextlib.closing(server):
        assert attempts(reknit.tool(name="charge")(lambda: post(server.url))) == tries


def test_a_tool_that_wrote_through_another_keeps_its_step(spans):
    plan = reknit.Plan("Charge once", [reknit.Step("charge", times=1), reknit.Step("debit", times=None)])
    charge = reknit.tool(name="charge")(in_turn(reknit.tool(name="debit")(lambda: None), bank(404)))
    with pytest.raises(reknit.PlanViolation), reknit.run("pay", plan=plan):
        in_turn(charge, charge)()


def test_a_tool_that_was_never_entered_gives_its_step_back(spans):
    assert attempts(reknit.tool(name="charge")(lambda amount: None)) == 3


@pytest.mark.parametrize(
    ("result", "tries"),
    [("declined", 3), ("declined: HTTP 503", 1), ("declined: timed out", 1), ("declined: connection reset", 1)],
)
def test_a_result_may_say_that_nothing_was_written(spans, result, tries):
    assert attempts(reknit.tool(name="charge", failed_if=lambda said: "declined" in said)(lambda: result)) == tries


def test_not_done_on_in_each_place(spans, monkeypatch):
    missing = MAY_HAVE["a missing key"]
    assert attempts(reknit.tool(name="charge", not_done_on=(LookupError,))(missing)) == 3
    assert attempts(reknit.tool(name="charge", not_done_on=OSError)(missing)) == 1
    options = read_record(state.ToolOptions, {"not_done_on": [KeyError]}, "tools")
    monkeypatch.setattr(state.guard, "settings", state.Settings(tools={"charge": options}))
    assert attempts(reknit.tool(name="charge")(missing)) == 3
    with pytest.raises(TypeError, match="lists exception classes"):
        reknit.tool(not_done_on="ValueError")


@pytest.mark.parametrize("handled", [False, True])
@pytest.mark.parametrize(("amount", "entries", "steps_used"), [("many", 0, False), (1, 1, True), (2, 1, True)])
def test_langchain_refusing_the_arguments_is_told_from_the_tool_raising(spans, handled, amount, entries, steps_used):
    entered = []

    def charge(amount: int):
        """Charge the card."""
        entered.append(amount)
        if amount == 1:
            raise ToolException("the receipt cannot be read")
        pydantic.TypeAdapter(int).validate_python("receipt")

    tool = StructuredTool.from_function(charge, handle_tool_error=handled, handle_validation_error=handled)
    assert attempts(lambda: tool.invoke({"amount": amount})) == (1 if steps_used else 3)
    assert len(entered) == entries
