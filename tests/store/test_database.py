from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select

from reknit.store.bulk import insert_rows, merging
from reknit.store.database import Database
from reknit.store.tables import approvals, charts, conversations, replicas, spend, state, telemetry
from reknit.store.tables.metadata import metadata

memory = state.memory


@pytest.fixture(params=["file", "memory", "postgresql"])
def database(request, tmp_path):
    urls = {"file": f"sqlite:///{tmp_path}/reknit.db", "memory": "sqlite://"}
    database = Database(urls.get(request.param) or request.getfixturevalue("postgres_url"))
    yield database
    database.close()


def count(database):
    with database.read() as connection:
        return connection.scalar(select(func.count()).select_from(memory))


def test_the_migration_builds_exactly_the_tables_that_the_code_declares(database):
    assert telemetry.spans.metadata is approvals.approvals.metadata is replicas.pulls.metadata
    assert spend.shared_spend.metadata is metadata
    assert charts.charts.metadata is conversations.conversations.metadata is metadata
    with database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_failed_transaction_leaves_nothing(database):
    with pytest.raises(ZeroDivisionError), database.write() as connection:
        insert_rows(connection, memory, [("a", "1")])
        assert count(database) in (0, 1)  # a read inside a write must not end it
        raise ZeroDivisionError
    assert count(database) == 0


def test_writers_queue_and_lose_no_update(database):
    def add_one(_):
        with database.write() as connection:
            value = int(connection.scalar(select(memory.c.record)) or 0)
            insert_rows(connection, memory, [("n", str(value + 1))], merging(memory))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, range(40)))
    with database.read() as connection:
        assert connection.scalar(select(memory.c.record)) == "40"


@pytest.mark.parametrize("rows", [0, 1, 7, 512, 1301])
def test_any_number_of_rows_goes_in(database, rows):
    with database.write() as connection:
        insert_rows(connection, memory, [(str(key), "") for key in range(rows)])
    assert count(database) == rows


def test_what_was_written_is_there_after_reopening(tmp_path):
    first = Database(f"sqlite:///{tmp_path}/reknit.db")
    with first.write() as connection:
        connection.execute(first.upsert(memory).values(key="a", record="1").on_conflict_do_nothing())
    first.close()
    second = Database(f"sqlite:///{tmp_path}/reknit.db")
    assert count(second) == 1
    second.close()
