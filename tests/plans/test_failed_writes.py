"""A write that raised keeps its step, unless it is known not to have happened."""

import contextlib
import socket
import urllib.error
import urllib.request

import httpx2
import pydantic
import pytest
import requests
from langchain_core.tools import StructuredTool, ToolException

import reknit
from reknit.guard import state
from reknit.guard.options import read_record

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


def bank(status, **reply):
    client = httpx2.Client(transport=httpx2.MockTransport(lambda request: httpx2.Response(status, **reply)))
    return lambda: client.post("http://127.0.0.1/charge").raise_for_status().json()["id"]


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
    "a refusal inside the tool": refused_inside,
    "a TypeError inside the tool": lambda: len(1),
}
HAS_NOT = {
    "402": bank(402),
    "429, wrapped": wrapped(bank(429)),
    "httpx": unconnected(httpx2.Client(trust_env=False).post),
    "requests": unconnected(with_requests),
    "urllib": unconnected(urllib.request.build_opener(urllib.request.ProxyHandler({})).open),
}


@pytest.mark.parametrize("case", [*MAY_HAVE, *HAS_NOT])
def test_only_a_write_that_was_turned_away_may_be_tried_again(spans, case):
    assert attempts(reknit.tool(name="charge")((MAY_HAVE | HAS_NOT)[case])) == (1 if case in MAY_HAVE else 3)


def test_a_tool_that_was_never_entered_gives_its_step_back(spans):
    assert attempts(reknit.tool(name="charge")(lambda amount: None)) == 3


@pytest.mark.parametrize(("result", "tries"), [("declined", 3), ("declined: HTTP 503", 1), ("declined: timed out", 1)])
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
