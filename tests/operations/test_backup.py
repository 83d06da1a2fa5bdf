import gzip
import shutil
import stat
import threading
from contextlib import closing

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import MetaData, NullPool, create_engine, select

from reknit.config.storage import choose_storage
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.protocol.leases import Start
from reknit.protocol.records import Log
from reknit.store import schema
from reknit.store.console_sessions import ConsoleSessionStore
from reknit.store.database import Database
from reknit.store.incidents import Action
from reknit.store.state import StateChanges, StateStore
from testkit.helpers import eventually
from testkit.serving import in_process
from testkit.telemetry import START, guarded_run, metrics_request, traces_request
from tests.operations.processes import reknit
from tests.server.test_retention import incident


def opened(folder):
    folder.mkdir(exist_ok=True)
    return closing(Database(f"sqlite:///{folder}/reknit.db"))


def contents(database):
    with database.read() as connection:
        (found := MetaData()).reflect(connection)
        return {
            name: sorted(map(tuple, connection.execute(select(table))), key=repr)
            for name, table in found.tables.items()
        }


def succeeds(*arguments):
    ended = reknit(*arguments)
    assert ended.exit_code == 0, ended.output
    return ended.stdout


def refusal(*arguments):
    ended = reknit(*arguments)
    assert (ended.exit_code, ended.stdout) == (1, "")
    return ended.stderr


@pytest.fixture
def saved(tmp_path):
    with opened(tmp_path / "first") as database:
        evidence, state_store = EmbeddedEvidence(database), StateStore(database)
        evidence.add([span for _ in range(50) for span in guarded_run(name="naïve '%s' ☃")])
        evidence.add(logs=[Log(service="shop", time=START, body="a\0b")])
        action = Action(at=START, by="ada", action="pause", detail="")
        state_store.commit(StateChanges(incidents={"i1": incident(START)}, actions=[action], memory={"key": [1.5]}))
        for _ in range(3):
            state_store.add_starts([Start(run_id="r", holdouts={})], START)
        state_store.drop_starts(START + 1)
    assert "1 incident, 50 runs" in succeeds("backup", tmp_path / "saved", "--data-dir", tmp_path / "first")
    return tmp_path / "saved"


def test_a_backup_moves_everything_to_postgresql_and_back_and_numbers_go_on(saved, tmp_path, postgres_url):
    succeeds("restore", saved, "--database-url", postgres_url)
    succeeds("backup", tmp_path / "again", "--database-url", postgres_url)
    succeeds("restore", tmp_path / "again", "--data-dir", tmp_path / "last")
    private = (saved, tmp_path / "again", tmp_path / "last/reknit.db")
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    with (
        opened(tmp_path / "first") as first,
        closing(Database(postgres_url)) as moved,
        opened(tmp_path / "last") as last,
    ):
        assert contents(first) == contents(moved) == contents(last)
        for database in (moved, last):
            EmbeddedEvidence(database).add(guarded_run())
            StateStore(database).commit(StateChanges(actions=[Action(at=START, by="ada", action="resume", detail="")]))
            StateStore(database).add_starts([Start(run_id="r", holdouts={})], START)
            assert [len(contents(database)[name]) for name in ("spans", "actions")] == [153, 2]
            assert contents(database)["starts"][0][0] == 4


def test_console_sessions_are_left_out(saved, tmp_path):
    with opened(tmp_path / "first") as database:
        ConsoleSessionStore(database).add("digest", "cookie", "{}", expires_at=START, most=1)
    succeeds("backup", tmp_path / "again", "--data-dir", tmp_path / "first")
    assert b"cookie" not in gzip.decompress((tmp_path / "again").read_bytes())


SECOND_MIGRATION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", "{last}"

def upgrade():
    op.alter_column("actions", "record", new_column_name="deed")
    op.add_column("runs", sa.Column("title", sa.Text()))
    op.execute("UPDATE runs SET title = 'Run ' || id")
    op.execute("{more}")
"""


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Makes this a later version, with one more migration."""
    folder, last = shutil.copytree(schema.MIGRATIONS, tmp_path / "migrations"), schema.revisions()[-1]

    def later(more="SELECT 1"):
        (folder / "versions/9000_later.py").write_text(SECOND_MIGRATION.format(last=last, more=more))
        monkeypatch.setattr(schema, "MIGRATIONS", folder)

    return later


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_later_version_restores_a_backup_as_it_would_upgrade_its_database(saved, release, kind, tmp_path, request):
    url = request.getfixturevalue("postgres_url") if kind == "postgres" else None
    where = ("--database-url", url) if url else ("--data-dir", tmp_path / "new")
    release("SELECT a_migration_that_fails")
    assert "a_migration_that_fails" in refusal("restore", saved, *where)
    release()
    assert "1 incident, 50 runs" in succeeds("restore", saved, *where)
    with closing(Database(url)) if url else opened(tmp_path / "new") as restored, opened(tmp_path / "first") as first:
        rows = contents(restored)
        assert rows == contents(first)
    assert rows["alembic_version"] == [("9000",)]
    assert [run[-1] for run in rows["runs"]] == [f"Run {run[0]}" for run in rows["runs"]] != []


def test_neither_a_backup_nor_a_refused_restore_upgrades_a_database(saved, release, tmp_path):
    before = (tmp_path / "first/reknit.db").read_bytes()
    release()
    assert "already holds data" in refusal("restore", saved, "--data-dir", tmp_path / "first")
    assert "50 runs" in succeeds("backup", tmp_path / "again", "--data-dir", tmp_path / "first")
    assert (tmp_path / "first/reknit.db").read_bytes() == before
    assert "50 runs" in succeeds("restore", tmp_path / "again", "--data-dir", tmp_path / "new")


def test_each_migration_is_in_the_file_of_its_number():
    scripts = ScriptDirectory(str(schema.MIGRATIONS)).walk_revisions()
    assert [script.revision for script in scripts][::-1] == schema.revisions()


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_backup_under_load_is_one_moment_and_holds_what_was_acknowledged(kind, tmp_path, request):
    url = request.getfixturevalue("postgres_url") if kind == "postgres" else None
    where = ("--database-url", url) if url else ("--data-dir", tmp_path)
    sent, stop = [], threading.Event()
    with in_process(tmp_path, url=url) as served:

        def send():
            while not stop.is_set():
                served.export("traces", traces_request(guarded_run())).raise_for_status()
                sent.append(1)

        served.export("metrics", metrics_request()).raise_for_status()
        sender = threading.Thread(target=send)
        sender.start()
        try:
            acknowledged = eventually(lambda: len(sent) > 30 and len(sent))
            succeeds("backup", tmp_path / "saved", *where)
        finally:
            stop.set()
            sender.join()
        if url:
            assert "A supervisor is using this database" in refusal("restore", tmp_path / "saved", *where)
    succeeds("restore", tmp_path / "saved", "--data-dir", tmp_path / "restored")
    with in_process(tmp_path / "restored") as served:
        rows = contents(served.services.database)
        (spent,) = served.get("spend", by="service")
    assert len(rows["spans"]) == 3 * len(rows["runs"]) == 3 * spent["runs"] >= 3 * acknowledged
    assert len(rows["metrics"]) == 1


def test_nothing_is_overwritten(saved, tmp_path):
    before = saved.read_bytes()
    assert "overwrites nothing" in refusal("backup", saved, "--data-dir", tmp_path / "first")
    assert saved.read_bytes() == before
    with choose_storage(None, tmp_path / "busy").owned():
        assert "Another supervisor is using" in refusal("restore", saved, "--data-dir", tmp_path / "busy")


def test_another_programs_tables_are_neither_backed_up_nor_touched(saved, tmp_path, postgres_url):
    with create_engine(postgres_url, poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("CREATE TABLE payroll AS SELECT 'salary' AS secret")
    succeeds("restore", saved, "--database-url", postgres_url)
    succeeds("backup", tmp_path / "again", "--database-url", postgres_url)
    assert b"salary" not in gzip.decompress((tmp_path / "again").read_bytes())
    with closing(Database(postgres_url)) as database:
        assert contents(database)["payroll"] == [("salary",)]


def test_a_backup_of_nothing_is_refused_and_leaves_no_file(tmp_path, postgres_url):
    assert "There is no database" in refusal("backup", tmp_path / "saved", "--data-dir", tmp_path / "typo")
    assert "nothing to back up" in refusal("backup", tmp_path / "saved", "--database-url", postgres_url)
    assert list(tmp_path.iterdir()) == []


def repacked(change):
    return lambda content: gzip.compress(change(gzip.decompress(content)))


SPOILT = [
    (lambda content: content[: len(content) // 2], "damaged: it ends early"),
    (lambda content: content[:-6] + bytes([content[-6] ^ 1]) + content[-5:], "damaged"),
    (lambda content: b"", "not a file that `reknit backup` wrote"),
    (lambda content: b"SQLite format 3\0" * 9, "not a file that `reknit backup` wrote"),
    (repacked(lambda plain: plain[: plain.rindex(b"\x82\xa4type\xa4_End") - 4]), "rows are missing"),
    (repacked(lambda plain: plain.replace(b"backup 1", b"backup 2", 1)), "A later version"),
    (repacked(lambda plain: plain.replace(schema.revisions()[-1].encode(), b"0099", 1)), "A later version"),
]


def test_a_file_that_cannot_be_restored_says_why_and_spoils_nothing(saved, tmp_path):
    for spoil, words in SPOILT:
        (tmp_path / "bad").write_bytes(spoil(saved.read_bytes()))
        assert words in refusal("restore", tmp_path / "bad", "--data-dir", tmp_path / "new")
    assert "50 runs" in succeeds("restore", saved, "--data-dir", tmp_path / "new")
