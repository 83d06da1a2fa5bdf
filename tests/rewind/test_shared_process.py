"""A fork in a process that has older threads, and other work."""

import inspect
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from multiprocessing.pool import ThreadPool

import pytest

import reknit
from reknit.rewind import Change, Rewind
from tests.rewind.graphs import chain, on

WAIT = 60


@pytest.fixture
def charged():
    return []


@pytest.fixture
def charge(charged):
    return reknit.tool(name="charge")(lambda who: charged.append(who))


@pytest.fixture
def older():
    """Starts a worker of some kind, and gives the way to hand it a job."""

    def start(kind):
        if kind is ThreadPool:
            pool = stack.enter_context(ThreadPool(1))
            return lambda job: pool.apply_async(job)
        if kind is ThreadPoolExecutor:
            (pool := stack.enter_context(ThreadPoolExecutor(1))).submit(int).result()
            return lambda job: pool.submit(job)
        jobs = kind()
        get = partial(inspect.unwrap(kind.get), jobs)  # as a worker that is older than any fork has it
        threading.Thread(target=lambda: [job() for job in iter(get, None)], daemon=True).start()
        stack.callback(jobs.put, None)
        return jobs.put

    with ExitStack() as stack:
        yield start


def done_by(hand, work, own_run=False):
    ended = threading.Event()

    def job():
        with suppress(reknit.ReknitError), reknit.run("job") if own_run else nullcontext():
            work()
        ended.set()

    hand(job)
    assert ended.wait(WAIT)


def fork_doing(sqlite, work, **terms):
    graph = chain({"pay": lambda state: work() if state["value"] else None}).compile(sqlite.saver)
    graph.invoke({"value": 0}, on())
    return Rewind(graph).fork("t", "pay", Change(state={"value": 1}), **terms)


@pytest.mark.parametrize("own_run", [False, True])
@pytest.mark.parametrize("kind", [queue.Queue, ThreadPool, ThreadPoolExecutor])
def test_one_worker_refuses_the_forks_job_and_does_productions(sqlite, older, charge, charged, kind, own_run):
    hand, requests = older(kind), older(queue.SimpleQueue)

    def pay():
        done_by(hand, lambda: charge("fork"), own_run)
        done_by(requests, lambda: done_by(hand, lambda: charge("production"), own_run), own_run=True)

    fork = fork_doing(sqlite, pay)
    assert (fork.status, charged) == ("stopped", ["production"]) and "--allow charge" in fork.reason
    done_by(hand, lambda: charge("later"), own_run)
    assert charged == ["production", "later"]


@pytest.mark.parametrize("own_run", [False, True])
@pytest.mark.parametrize("kind", [queue.Queue, ThreadPool])
def test_a_job_that_waits_until_the_fork_has_ended_is_still_held_back(sqlite, older, charge, charged, kind, own_run):
    hand, free = older(kind), threading.Event()
    hand(lambda: free.wait(WAIT))

    def job():
        with suppress(reknit.ReknitError), reknit.run("job") if own_run else nullcontext():
            charge("fork")

    fork_doing(sqlite, lambda: hand(job) and None)
    free.set()
    done_by(hand, lambda: charge("later"))
    assert charged == ["later"]


def test_a_call_that_cannot_be_told_apart_is_refused_unless_allowed(sqlite, older, charge, charged):
    hand = older(queue.SimpleQueue)
    fork = fork_doing(sqlite, lambda: done_by(hand, lambda: charge("someone")))
    assert (fork.status, charged) == ("stopped", []) and "outside any run" in fork.reason
    fork = fork_doing(sqlite, lambda: done_by(hand, lambda: charge("someone")), allow=["charge"])
    assert (fork.status, charged) == ("finished", ["someone"])


def test_a_production_graph_that_began_before_the_fork_writes_during_it(sqlite, charge, charged):
    began, forking = threading.Event(), threading.Event()
    live = chain({"pay": lambda state: began.set() or (forking.wait(WAIT) and charge("production"))}).compile()
    (thread := threading.Thread(target=live.invoke, args=[{}])).start()
    assert began.wait(WAIT)
    fork = fork_doing(sqlite, lambda: forking.set() or thread.join(WAIT))
    assert (fork.status, charged) == ("finished", ["production"]) and "called charge meanwhile" in fork.notes[0]


def test_a_connection_that_the_fork_gave_back_is_no_job(sqlite, older, charge, charged):
    requests, connections = older(queue.SimpleQueue), queue.Queue()
    connections.put("connection")

    def serve():
        connection = connections.get()
        charge(connection)
        connections.put(connection)

    fork = fork_doing(sqlite, lambda: connections.put(connections.get()) or done_by(requests, serve, own_run=True))
    assert (fork.status, charged) == ("finished", ["connection"])
