import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx2
import pytest
from sqlalchemy import make_url
from sqlalchemy.exc import OperationalError

from reknit.store import locks
from reknit.store.database import Database
from reknit.store.election import LeaderElection
from reknit.store.state import LeadershipLost, StateChanges, StateStore
from testkit.cluster import Cluster
from testkit.helpers import eventually


@pytest.fixture
def connect(postgres_url):
    with ExitStack() as stack:
        yield lambda url=postgres_url: stack.enter_context(closing(Database(url)))


@pytest.fixture
def running():
    with ExitStack() as stack:

        def start(database):
            election = LeaderElection(database)
            election.start()
            stack.callback(election.stop)
            return election

        yield start


def occupied(database):
    with database.read() as connection:
        return connection.scalar(locks.LEAD_TAKEN)


def test_one_holds_the_lead_and_the_next_has_it_when_that_one_stops(connect, running):
    database = connect()
    assert not occupied(database)
    first, second = running(database), running(connect())
    assert (first.held, second.held, occupied(database)) == (True, False, True)
    first.stop()
    eventually(lambda: second.held)
    assert not first.held


def test_a_replica_hears_of_the_others_writes_without_asking(connect, running):
    running(connect())
    news, other = threading.Event(), connect()
    running(connect()).on_news = news.set
    assert not news.wait(2 * locks.BEAT)
    StateStore(other).commit(StateChanges(memory={"news": 1}))
    assert news.wait(60)


def test_deployments_in_two_schemas_of_one_database_each_have_a_lead(connect, running, postgres_url):
    with connect().write() as connection:
        connection.exec_driver_sql("CREATE SCHEMA staging")
    other = make_url(postgres_url).update_query_dict({"options": "-csearch_path=staging"}).render_as_string()
    assert running(connect()).held and running(connect(other)).held


def test_a_holder_doubts_its_lead_before_anyone_can_have_taken_it(connect):
    now = 0.0
    election = LeaderElection(connect(), lambda: now)
    election.beat()
    assert election.held
    now = locks.FROZEN_SESSION_TIMEOUT_SECONDS - 0.5
    assert not election.held
    election.beat()
    assert election.held


def test_a_replica_that_freezes_in_a_write_loses_its_lead_and_its_transaction(connect, running):
    frozen, other = connect(), connect()
    election = LeaderElection(frozen)
    election.beat()  # and never again
    with pytest.raises(OperationalError), frozen.write() as connection:
        connection.exec_driver_sql("INSERT INTO memory VALUES ('half', '1')")
        successor = running(other)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(StateStore(other).commit, StateChanges(memory={"whole": 1})).result()
        eventually(lambda: successor.held)
    election.beat()
    assert not election.held
    assert StateStore(other).recall("", int) == {"whole": 1}


def test_a_deposed_leader_stores_nothing(connect):
    old = StateStore(connect()).lead()
    old.commit(StateChanges(memory={"by": "old"}))
    new = StateStore(connect()).lead()
    with pytest.raises(LeadershipLost):
        old.commit(StateChanges(memory={"by": "old, too late"}))
    assert new.remembered("by", str) == "old"
    new.commit(StateChanges(memory={"by": "new"}))
    assert new.remembered("by", str) == "new"


def test_the_clock_is_the_databases(connect, monkeypatch):
    true = time.time
    monkeypatch.setattr(time, "time", lambda: true() + 600)
    before, database = true(), connect()
    assert before - 30 < database.clock() < true() + 30


def test_a_replica_starts_although_the_only_other_is_frozen_in_a_write(connect):
    with ThreadPoolExecutor(1) as pool, pytest.raises(OperationalError), connect().write() as connection:
        connection.exec_driver_sql("INSERT INTO memory VALUES ('half', '1')")
        started = pool.submit(connect).result(timeout=30)
    assert StateStore(started).recall("", int) == {}


def test_of_replicas_that_start_at_one_moment_on_an_empty_database_one_leads(postgres_url):
    with Cluster({}, postgres_url) as cluster, ThreadPoolExecutor(3) as pool:
        list(pool.map(cluster.start_replica, "abc"))
        eventually(cluster.leader)
        statuses = [
            httpx2.get(f"{url}/api/v1/status", headers=cluster.bearer("viewer")) for url in cluster.urls.values()
        ]
        assert sum(status.json()["replica"]["leading"] for status in statuses) == 1
