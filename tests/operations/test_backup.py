import gzip
import stat
import threading
from contextlib import closing

import pytest
from sqlalchemy import inspect, select

from reknit.config.storage import choose_storage
from reknit.core.incidents import Action
from reknit.core.leases import Start
from reknit.core.records import Log
from reknit.evidence.embedded import EmbeddedEvidence
from reknit.store import backup
from reknit.store.database import Database
from reknit.store.ledger import Changes, Ledger
from reknit.store.metadata import metadata
from tests.helpers import eventually
from tests.operations.processes import reknit
from tests.server.test_housekeeping import incident
from tests.serving import in_process
from tests.telemetry import START, guarded_run, metrics_request, traces_request


def opened(folder):
    folder.mkdir(exist_ok=True)
    return closing(Database(f"sqlite:///{folder}/reknit.db"))


def contents(database):
    with database.read() as connection:
        return {
            name: sorted(map(tuple, connection.execute(select(table))), key=repr)
            for name, table in backup.lasting_tables().items()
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
        evidence, ledger = EmbeddedEvidence(database), Ledger(database)
        evidence.add_spans([span for _ in range(50) for span in guarded_run(name="naïve '%s' ☃")])
        evidence.add_logs([Log(service="shop", time=START, body="a\0b")])
        action = Action(at=START, by="ada", action="pause", detail="")
        ledger.commit(Changes(incidents={"i1": incident(START)}, actions=[action], memory={"key": [1.5]}))
        for _ in range(3):
            ledger.add_starts([Start(run_id="r", holdouts={})], START)
        ledger.drop_starts(START + 1)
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
            EmbeddedEvidence(database).add_spans(guarded_run())
            Ledger(database).commit(Changes(actions=[Action(at=START, by="ada", action="resume", detail="")]))
            Ledger(database).add_starts([Start(run_id="r", holdouts={})], START)
            assert [len(contents(database)[name]) for name in ("spans", "actions")] == [153, 2]
            assert contents(database)["starts"][0][0] == 4


def test_every_table_is_backed_up_or_marked_transient(tmp_path):
    with opened(tmp_path / "data") as database, database.read() as connection:
        left_out = set(inspect(connection).get_table_names()) - backup.lasting_tables().keys() - {"alembic_version"}
    assert left_out and all(metadata.tables[name].info["transient"] for name in left_out)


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
    assert "already holds data" in refusal("restore", saved, "--data-dir", tmp_path / "first")
    with choose_storage(None, tmp_path / "busy").owned():
        assert "Another supervisor is using" in refusal("restore", saved, "--data-dir", tmp_path / "busy")


def test_a_backup_of_nothing_is_refused_and_leaves_no_file(tmp_path, postgres_url):
    assert "There is no database" in refusal("backup", tmp_path / "saved", "--data-dir", tmp_path / "typo")
    assert "nothing to back up" in refusal("backup", tmp_path / "saved", "--database-url", postgres_url)
    assert list(tmp_path.iterdir()) == []


def repacked(change):
    return lambda content: gzip.compress(change(gzip.decompress(content)))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda content: content[: len(content) // 2], "damaged: it ends early"),
        (lambda content: content[:-6] + bytes([content[-6] ^ 1]) + content[-5:], "damaged"),
        (lambda content: b"", "not a file that `reknit backup` wrote"),
        (lambda content: b"SQLite format 3\0" * 9, "not a file that `reknit backup` wrote"),
        (repacked(lambda plain: plain[: plain.rindex(b"\x82\xa4type\xa4_End") - 4]), "rows are missing"),
        (repacked(lambda plain: plain.replace(b"backup 1", b"backup 2", 1)), "A later version"),
        (repacked(lambda plain: plain.replace(b"0001", b"0099", 1)), "A later version"),
    ],
)
def test_a_file_that_cannot_be_restored_says_why_and_spoils_nothing(saved, tmp_path, spoil, words):
    (tmp_path / "bad").write_bytes(spoil(saved.read_bytes()))
    assert words in refusal("restore", tmp_path / "bad", "--data-dir", tmp_path / "new")
    assert "50 runs" in succeeds("restore", saved, "--data-dir", tmp_path / "new")
