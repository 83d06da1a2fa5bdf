"""An agent that is killed at a chosen point: on either side of each journal entry, and of each effect on the world."""

import itertools
import json
import os
import signal
import sqlite3
import sys
from pathlib import Path
from typing import TypedDict

import reknit
from reknit import integrations
from reknit.guard.client.approvals import ApprovalsClient
from reknit.guard.client.connection import Connection
from reknit.guard.plans import runner  # noqa: F401 (loaded once, not in every fork)
from reknit.guard.plans.files import LocalStore
from reknit.guard.state import GuardState, Settings
from reknit.protocol.records import Scope

PLAN = reknit.Plan(
    "Book a flight under $400",
    [reknit.Step("hold", times=9), reknit.Step("book_flight", times=9, require="args.price <= 400")],
    ask=True,
)


class Trip(TypedDict, total=False):
    price: int


def agent(world, fatal, kind):
    points = itertools.count()

    def point():
        if next(points) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def perilous(work):
        def wrapped(*args):
            point()
            work(*args)
            point()

        return wrapped

    def record(line):
        with world.open("a") as file:
            print(line, file=file)

    effect = perilous(record)

    @reknit.tool(compensate=lambda what: effect(f"release {what}"))
    def hold(what):
        effect(f"hold {what}")

    @reknit.tool
    def book_flight(price):
        effect(f"book {price}")

    def choose():
        hold("car" if reknit.violations() else "seat")
        return 320 if reknit.violations() else 1200

    @reknit.run("book", plan=PLAN, key=str)
    def plain(trip):
        if reknit.restore() is None:
            assert "saved" not in world.read_text(), "a checkpoint was lost"
            hold("visa")
            reknit.checkpoint("visa held", {"visa": True})
            record("saved")
        book_flight(choose())

    def in_langgraph(trip):
        builder = StateGraph(Trip).add_sequence(
            [
                ("visa", lambda state: hold("visa")),
                ("choose", lambda state: {"price": choose()}),
                ("book", lambda state: book_flight(state["price"])),
            ]
        )
        saver = SqliteSaver(sqlite3.connect(world.with_suffix(".db"), check_same_thread=False))
        graph, config = builder.set_entry_point("visa").compile(saver), {"configurable": {"thread_id": trip}}
        with reknit.run("book", plan=PLAN):
            result = graph.invoke(None if graph.get_state(config).created_at else {}, config)
            while "__interrupt__" in (result or {}):
                result = graph.invoke(Command(resume=False), config)

    LocalStore.append, ThreadStore.append = perilous(LocalStore.append), perilous(ThreadStore.append)
    reknit.guard.state.guard.approvals_client = ApprovalsClient(connection, Scope(world.stem))
    (plain if kind == "plain" else in_langgraph)(world.stem)


def forked(*args):
    """Forks, since starting Python a hundred times would take minutes."""
    if (child := os.fork()) == 0:
        try:
            agent(*args)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    from filelock import FileLock  # noqa: F401

    from reknit.integrations.langgraph.journal import ThreadStore

    folder, kind = Path(sys.argv[1]), sys.argv[2]
    if kind == "langgraph":
        from langgraph.checkpoint.sqlite import SqliteSaver
        from langgraph.graph import StateGraph
        from langgraph.types import Command
    # All of `reknit.init` but its telemetry, and once, as it takes longer than the run.
    reknit.guard.state.guard, connection = GuardState(Settings()), Connection(os.environ["REKNIT_URL"])
    integrations.install()
    endings = {}
    for fatal in itertools.count():
        (world := folder / f"{kind}-{fatal}.txt").touch()
        if (first := forked(world, fatal, kind)) != -signal.SIGKILL:
            break
        endings[world.name] = forked(world, None, kind)
    print(json.dumps(endings | {world.name: first}))
