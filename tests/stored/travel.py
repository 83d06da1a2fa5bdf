"""A booking under a plan, as a function and as a graph. It prints each write, and dies where `die` says.

It uses only what the first manual shows, so the version that made the fixtures ran this same file.
"""

import os
import sqlite3
import sys
from typing import TypedDict

import reknit

PLAN = reknit.Plan("Book a flight", [reknit.Step("hold", times=1), reknit.Step("book", require="args.price <= 400")])
STRICT = reknit.Plan("Book a flight", PLAN.steps, thresholds={"ask": 0.25, "roll_back": 0.25, "stop": 0.9})
DIE = "die" in sys.argv


@reknit.tool(compensate=lambda seat: print("release", seat, flush=True))
def hold(seat):
    print("hold", seat, flush=True)
    return {"hold": f"H-{seat}"}


@reknit.tool
def book(held, price):
    print("book", held, price, flush=True)


@reknit.run("trip", plan=STRICT, key=lambda trip: trip)
def as_function(trip):
    if (seats := reknit.restore()) is None:
        print("search", flush=True)
        seats = ["1A", "32C"]
        reknit.checkpoint("seats found", seats)
    seat, price = (seats[1], 320) if reknit.violations() else (seats[0], 1200)
    held = hold(seat)["hold"]
    if DIE and reknit.violations():
        os._exit(0)
    book(held, price)


class Trip(TypedDict, total=False):
    seat: str


def reserve(state):
    held = hold(state["seat"])["hold"]
    if DIE:
        os._exit(0)
    book(held, 320)


def as_graph():
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import START, StateGraph

    saver = SqliteSaver(sqlite3.connect("graph.db", check_same_thread=False))
    graph = StateGraph(Trip).add_node(reserve).add_edge(START, "reserve").compile(saver)
    with reknit.run("trip", plan=PLAN):
        graph.invoke({"seat": "32C"} if DIE else None, {"configurable": {"thread_id": "trip-1"}})


if __name__ == "__main__":
    reknit.init(service="travel")
    as_graph() if "graph" in sys.argv else as_function("trip-1")
