"""A real supervisor on either database, which must stay well whatever it is sent."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from reknit.config.model import Config
from testkit import serving
from testkit.helpers import eventually

CONFIG = {
    "policy": {"mode": "live"},
    "failures": {
        "tool_errors": {"cures": ["break_circuit"]},
        "cost_spike": {"over_usd": 1, "session_over_usd": 5},
        "said_so": {"signal": "logs", "bad": {"@body": {"contains": "refused"}}},
    },
}


@contextmanager
def supervised(folder, url=None):
    logged = BufferingHandler(10**9)
    logged.addFilter(lambda record: record.exc_info is not None)
    logging.getLogger().addHandler(logged)
    with serving.in_process(folder, Config.model_validate(CONFIG), url) as served:
        served.logged = logged.buffer
        served.http.headers["Connection"] = "close"  # so that one crash is not blamed on the next request too
        served.http.post("/sign-in", data={"token": served.tokens["viewer"]})  # for the console's pages
        yield served
    logging.getLogger().removeHandler(logged)
    assert_no_crash(served)


def assert_no_crash(served):
    """In a route, or on any of the supervisor's threads."""
    crashes, served.logged[:] = list(served.logged), []
    if crashes:
        raise crashes[0].exc_info[1]


def answered(served, method, path, role, **options):
    """A result, or a refusal with a reason."""
    headers = {"Content-Type": "application/json", **served.bearer(role), **options.pop("headers", {})}
    reply = served.http.request(method, path, headers=headers, **options)
    if reply.status_code == 500:
        eventually(lambda: served.logged)  # the cause is logged after the reply is sent
    assert_no_crash(served)
    assert reply.status_code < 500, f"{path}: {reply.text[:300]}"
    assert reply.is_success or reply.content
    return reply
