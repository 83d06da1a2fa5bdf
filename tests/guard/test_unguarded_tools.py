"""A plan does not pass in silence where the application runs its tool unseen."""

from contextlib import nullcontext

import pytest

import reknit
from reknit.guard import state
from tests.guard.fakes import completion, reply

PLAN = reknit.Plan("Pay once", [reknit.Step("pay_invoice")])


@pytest.mark.parametrize(
    ("case", "is_stopped"),
    [("unmarked", True), ("marked, and declined", False), ("malformed", False), ("not answered", False)],
)
def test_a_result_that_no_guarded_tool_gave_stops_the_run(guarded, provider, client, monkeypatch, case, is_stopped):
    function = {"name": "pay_invoice", "arguments": "[" if case == "malformed" else "{}"}
    message = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}
    provider.respond = lambda request: reply(completion() | {"choices": [{"message": message}]})
    if case == "marked, and declined":
        monkeypatch.setitem(state.declared, "pay_invoice", state.ToolOptions())
    history = [{"role": "user", "content": "Pay."}]
    stop = pytest.raises(reknit.PlanViolation, match="mark its") if is_stopped else nullcontext()
    with stop, reknit.run("pay", plan=PLAN):
        for _ in range(3):
            client.chat.completions.create(model="gpt-4o", messages=history)
            if case != "not answered":
                history += [message, {"role": "tool", "tool_call_id": "c", "content": "Paid."}]
    assert len(provider.requests) == (1 if is_stopped else 3)
