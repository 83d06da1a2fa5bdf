import pytest

from reknit.protocol.leases import DayElsewhere, DaySpend, Pull
from reknit.store.database import Database
from reknit.store.shared_spend import KEPT_SECONDS, SharedSpendStore
from reknit.supervisor.cluster.spend import exchange_spend


def chat(store, agent, usd, now=1.0, service="shop", session="chat\0"):
    pull = Pull(agent=agent, service=service, environment="default", spent={session: {"usd": usd}})
    return exchange_spend(store, pull, now).spent_elsewhere[session].get("usd", 0)


def day(store, machine, usd, now, date="2027-01-02"):
    today = DaySpend(day=date, spender=machine, totals={"usd": usd})
    pull = Pull(agent=str(now), service="shop", environment="default", spent_today=today)
    return exchange_spend(store, pull, now).today_elsewhere


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_spend_outlasts_a_restart_and_goes_once_its_session_is_long_idle(kind, tmp_path, request):
    url = f"sqlite:///{tmp_path}/reknit.db" if kind == "sqlite" else request.getfixturevalue("postgres_url")
    first = Database(url)
    for session in ("chat\0", "idle"):
        chat(SharedSpendStore(first), "one", 0.5, session=session)
    first.close()
    second = Database(url)
    store = SharedSpendStore(second)
    assert (chat(store, "two", 0.25), chat(store, "two", 0, service="other")) == (0.5, 0)
    assert chat(store, "three", 1, now=KEPT_SECONDS + 2) == 0.75
    assert chat(store, "four", 0, now=KEPT_SECONDS + 3) == 1.75
    assert chat(store, "four", 0, now=KEPT_SECONDS + 3, session="idle") == 0
    second.close()


def test_a_late_or_negative_report_takes_nothing_back(state_store):
    for agent, usd in (("one", 0.5), ("one", 0.25), ("two", -9)):
        chat(state_store.shared_spend, agent, usd)
    assert chat(state_store.shared_spend, "three", 0) == 0.5


def test_a_day_counts_each_machine_once_and_says_how_many_are_there(state_store):
    store = state_store.shared_spend
    day(store, "a", 1, now=1)
    day(store, "a", 2, now=2)
    day(store, "b", 4, now=3)
    assert day(store, "c", 0, now=4) == DayElsewhere(totals={"usd": 6}, spenders=2)
    day(store, "a", 2, now=500)
    assert day(store, "c", 0, now=501) == DayElsewhere(totals={"usd": 6}, spenders=1)
    assert day(store, "c", 0, now=502, date="2027-01-03") == DayElsewhere(totals={}, spenders=0)
