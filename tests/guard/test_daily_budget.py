"""Guards that share a folder stand for one machine's processes. None has a supervisor unless it says so."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

import reknit
from reknit import Budget, BudgetExceeded, Price
from reknit.formats import WireRequest
from reknit.formats.chat import CHAT
from reknit.guard.limits import day_file
from reknit.guard.limits.daily import DailyTally
from reknit.guard.limits.day_file import DayFile, DayRecord
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.exchange import ModelExchange
from reknit.guard.state import GuardState, Settings
from reknit.protocol.leases import DayElsewhere
from reknit.protocol.records import Scope
from testkit.helpers import eventually

ANSWER = json.dumps({"usage": {"prompt_tokens": 1, "completion_tokens": 100}}).encode()  # $1


@pytest.fixture(autouse=True)
def now(monkeypatch):
    now = [1_800_000_000.0]
    monkeypatch.setattr(DailyTally, "wall_clock", staticmethod(lambda: now[0]))
    return now


def process(service="shop"):
    guard = GuardState(Settings(daily_budget=Budget(usd=10), prices={"m": Price(input=0, output=10_000)}))
    guard.scope = Scope(service, "default")
    return guard


def exchange(guard, cap=100):
    request = WireRequest("/chat/completions", {"model": "m", "messages": [], "max_tokens": cap})
    return ModelExchange(guard, Endpoint(CHAT, "ours", ""), request)


def spend(guard, calls=99):
    with suppress(BudgetExceeded):
        for done in range(calls):
            one = exchange(guard)
            assert list(one.begin().pauses(None)) == []
            one.received(ANSWER, "application/json")
            done += 1
    return done


def test_a_machines_processes_share_the_day_until_midnight(now):
    first = process()
    assert [spend(first, 4), spend(process(), 3), spend(first), spend(process())] == [4, 3, 3, 0]
    assert spend(process("other")) == 10
    now[0] += 86400
    assert spend(first) == 10


def test_a_call_waits_for_another_process_and_a_dead_ones_hold_is_charged(now):
    dying = exchange(process(), cap=700).begin()
    dying.span.deactivate()
    waiting = exchange(process(), cap=400).begin().pauses(None)
    assert next(waiting) < next(waiting)
    now[0] += 31
    with pytest.raises(BudgetExceeded):
        list(waiting)
    assert spend(process()) == 3


@pytest.mark.parametrize(("away", "calls"), [(False, 6), (True, 2)])
def test_a_machine_keeps_to_its_share_while_the_supervisor_is_away(away, calls):
    tally = process().daily_tally()
    report, _ = tally.report()
    tally.hear(report, DayElsewhere(totals={"usd": 4}, spenders=2))
    if away:
        tally.hear(report, None)
    assert spend(process()) == calls


def test_it_holds_in_one_process_where_nothing_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REKNIT_HOME", str(tmp_path / "file"))
    guard = process()
    assert spend(guard) == 10
    assert any("REKNIT_HOME" in warning for warning in guard.warnings)


def test_a_guard_reports_its_day(supervisor):
    with pytest.raises(ValueError):
        reknit.Guard(daily_budget=Budget(seconds=1))
    reknit.init(service="support", daily_budget=Budget(steps=1))
    reknit.tool(abs)(1)
    with pytest.raises(BudgetExceeded):
        reknit.tool(abs)(2)
    eventually(lambda: any(pull.spent_today and pull.spent_today.totals["steps"] == 1 for pull in supervisor.pulls))


def test_processes_that_write_at_once_lose_nothing(tmp_path):
    def add():
        file = DayFile(tmp_path / "day.json", pytest.fail)
        for _ in range(300):
            record = file.begin()
            record.other_machines += 1
            record.spender = "x" * (record.other_machines % 7 * 5000)  # so that it grows and shrinks
            assert file.commit(record)

    with ThreadPoolExecutor(4) as pool:
        for done in [pool.submit(add) for _ in range(4)]:
            done.result()
    file = DayFile(tmp_path / "day.json", pytest.fail)
    record = file.begin()
    file.commit(record)
    assert record.other_machines == 1200


def test_a_file_that_was_cut_short_gives_way_to_the_last_record(tmp_path):
    file = DayFile(tmp_path / "day.json", pytest.fail)
    file.begin()
    file.commit(DayRecord(day="2027-01-02", spent={"usd": 3.0}))
    (tmp_path / "day.json").write_bytes(b'{"day":"20')
    record = file.begin()
    assert file.commit(record) and record.spent == {"usd": 3.0}


def test_a_frozen_process_holds_up_one_call_and_not_each(tmp_path, monkeypatch):
    slept = []
    monkeypatch.setattr(day_file, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: len(slept) / 4))
    frozen, other = (DayFile(tmp_path / "day", lambda warning: None) for _ in range(2))
    frozen.begin()
    assert not any(other.commit(other.begin()) for _ in range(5))
    assert len(slept) == 4
    frozen.commit(DayRecord("today"))
    assert other.begin().day == "today"
    assert other.commit(DayRecord("today"))
