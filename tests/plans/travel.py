"""Simulated travel tools, and the person who answers for them."""

from concurrent.futures import Future
from threading import Thread

import reknit
from testkit.helpers import eventually

GOAL = "Book a flight under $400"
BOOK = reknit.Step("book_flight", times=1, require="args.price <= 400")


def plan(*more, **options):
    return reknit.Plan(goal=GOAL, steps=[*more, BOOK], **options)


class Travel:
    def __init__(self):
        self.log = log = []

        @reknit.tool(read_only=True)
        def search():
            return [1200, 320]

        @reknit.tool
        def book_flight(price, error=None):
            if error:
                raise error
            log.append(f"book {price}")
            return {"price": price}

        @reknit.tool
        def release(hold):
            log.append(f"release {hold}")

        @reknit.tool(compensate=lambda result: release(result["hold"]))
        def hold(what):
            log.append(f"hold {what}")
            return {"hold": what}

        @reknit.tool
        def email(to):
            log.append(f"email {to}")
            return "sent"

        self.search, self.book, self.hold, self.email = search, book_flight, hold, email


class Desk:
    def __init__(self, server):
        self.server = server

    def pending(self):
        return self.server.get("approvals", state="pending")

    def asked(self):
        return eventually(self.pending)[0]

    def answer(self, verb, approval=None, **body):
        approval = approval or self.asked()
        path = f"/api/v1/approvals/{approval['id']}/{verb}"
        return self.server.http.post(path, json=body, headers=self.server.bearer("operator")).raise_for_status().json()


def in_background(work):
    future = Future()

    def attempt():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=attempt, daemon=True).start()
    return future


def named(spans, name):
    return [span.attributes for span in spans if span.name == name]
