"""What the first release stored still opens, whole.

format-1.tar.xz was made by commit e8f32c7, and is never made again. It holds a data folder and its backup, with what
that version's API answered about them, and the two journals that `travel.py die` left. The agent's model was simulated.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tarfile
import time
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from reknit.cli import app
from reknit.config.model import Config
from testkit.serving import in_process

HERE = Path(__file__).parent
# The incidents were left open, so the rest of their fields move on with the clock.
FIXED = ("id", "service", "failure", "target", "summary", "onset", "opened_at", "cured_at", "before", "run_ids")


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(HERE / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def known_part(new, old):
    """`new` without the fields that were added since `old`."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: known_part(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [known_part(*pair) for pair in zip(new, old, strict=True)]
    return new


def assert_whole(stored, url, from_backup=True):
    answers = json.loads((stored / "answers.json").read_text())
    config = Config.model_validate(yaml.safe_load((stored / "reknit.yaml").read_text()))
    with in_process(stored, config, url) as served:

        def get(path):
            return served.http.get(f"/api/v1/{path}", headers=served.bearer("viewer")).raise_for_status().json()

        for old in answers.pop("incidents"):
            new = get(f"incidents/{old['id']}")
            fixed = {key: old[key] for key in FIXED}
            assert known_part(new, fixed) == fixed
            assert known_part(new["stages"][: len(old["stages"])], old["stages"]) == old["stages"]
            [cure] = old["treatments"]
            assert new["treatments"][0]["params"] == cure["params"]
            assert new["treatments"][0]["judgement"]["verdict"] == cure["judgement"]["verdict"]
            spans = answers.pop(f"incidents/{old['id']}/spans")
            assert {span["span_id"] for span in get(f"incidents/{old['id']}/spans")} >= {s["span_id"] for s in spans}
            assert old["summary"].split()[-1].rstrip(".") in get(f"incidents/{old['id']}/report")["markdown"]
        cures = answers.pop("cures")
        assert get("cures")["paused_by"] == cures["paused_by"]
        assert known_part(get("cures")["actions"], cures["actions"]) == cures["actions"]
        job = next(path for path in answers if path.startswith("rewind/"))
        if from_backup:
            del answers[job]  # a backup leaves forks out
        assert len(answers["runs?limit=1000"]) == 164
        for path, old in answers.items():
            assert known_part(get(path), old) == old, path


def test_a_data_folder_opens(stored):
    assert_whole(stored, f"sqlite:///{stored}/data/reknit.db", from_backup=False)


def test_a_backup_restores(stored):
    done = CliRunner().invoke(app, ["restore", str(stored / "backup.reknit"), "--data-dir", str(stored / "restored")])
    assert done.exit_code == 0, done.output
    assert_whole(stored, f"sqlite:///{stored}/restored/reknit.db")


def test_a_backup_restores_to_postgresql(stored, postgres_url):
    done = CliRunner().invoke(app, ["restore", str(stored / "backup.reknit"), "--database-url", postgres_url])
    assert done.exit_code == 0, done.output
    assert_whole(stored, postgres_url)


@pytest.mark.parametrize("how", ["function", "graph"])
def test_a_run_is_taken_up_from_its_journal_and_repeats_no_write(stored, how):
    with closing(sqlite3.connect(stored / "journals/journals.db")) as journals, journals:
        journals.execute("UPDATE runs SET opened = ?", [time.time()])  # or it is deleted for its age
    variables = {**os.environ, "REKNIT_HOME": str(stored), "REKNIT_URL": "http://127.0.0.1:1"}
    command = [sys.executable, HERE / "travel.py", how]
    assert subprocess.check_output(command, cwd=stored, env=variables, text=True) == "book H-32C 320\n"
