import pytest

from reknit.config import storage
from reknit.config.storage import StorageError, choose_storage
from testkit.helpers import free_port
from tests.operations.processes import reknit
from tests.server.test_serve_command import refusal


@pytest.mark.parametrize(
    "pasted",
    [
        "postgresql://ada:p%40ss/w0rd@db:6432/reknit?sslmode=require",
        "postgres://ada:p%40ss%2Fw0rd@db:6432/reknit?sslmode=require\n",
        '"postgresql+psycopg2://ada:p%40ss%2Fw0rd@db:6432/reknit?sslmode=require"',
    ],
)
def test_a_url_is_taken_as_people_paste_it_and_shown_without_its_password(pasted):
    chosen = choose_storage(pasted, None)
    assert chosen.url == "postgresql+psycopg://ada:p%40ss%2Fw0rd@db:6432/reknit?connect_timeout=5&sslmode=require"
    assert str(chosen) == "postgresql://ada:***@db:6432/reknit"
    assert "w0rd" not in repr(chosen)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("postgresql://ada:hun@ter2@db/reknit", "written as %40"),
        ("postgresql://ada:hunter2/reknit", "cannot be read"),
        ("postgresql://ada:hunter2@db:99999/reknit", "cannot be read"),
        ("mysql://ada:hunter2@db/reknit", "must look like postgresql://"),
        ("host=db password=hunter2", "must look like postgresql://"),
        ("", "must look like postgresql://"),
        ("sqlite:///reknit.db", "--data-dir"),
    ],
)
def test_a_bad_url_is_explained_and_not_repeated(url, words, tmp_path):
    ended = reknit("backup", tmp_path / "saved", "--database-url", url)
    assert ended.exit_code == 1 and words in ended.stderr
    assert "ter2" not in ended.output


def test_an_option_comes_before_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("REKNIT_DATABASE_URL", "postgres://db/one?password=hunter2")
    assert str(choose_storage(None, None)) == "postgresql://db/one"
    assert str(choose_storage(None, tmp_path)) == str(tmp_path)
    assert str(choose_storage("postgres://db/two", tmp_path)) == "postgresql://db/two"


def test_a_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.setattr(storage, "find_spec", lambda _: None)
    with pytest.raises(StorageError, match=r'pip install "\.\[postgres\]"'):
        choose_storage("postgres://db/one", None)


def test_a_database_that_does_not_answer_stops_the_start_without_its_password(tmp_path):
    error = refusal(tmp_path, "--database-url", f"postgres://ada:hunter2@127.0.0.1:{free_port()}/reknit")
    assert "Cannot open the database" in error and "hunter2" not in error
    assert not (tmp_path / "data").exists()
