import socket
import stat
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from reknit.config.model import Config
from reknit.config.tokens import load_tokens
from reknit.protocol.roles import ROLES, token_file
from reknit.server.runtime import run
from testkit.serving import own_process, serve_command
from testkit.telemetry import guarded_run


def refusal(folder, *options):
    ended = subprocess.run(serve_command(folder, *options), cwd=folder, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "Traceback" not in ended.stderr
    return ended.stderr


def test_one_supervisor_owns_a_folder_and_what_it_acknowledged_outlives_a_kill(tmp_path):
    with own_process(tmp_path) as first:
        assert "Another supervisor is using" in refusal(tmp_path)
        for _ in range(5):
            first.send(guarded_run())
        first.process.kill()
    with own_process(tmp_path) as second:
        assert second.tokens["agent"] == first.tokens["agent"]
        assert [one["spans"] for one in second.get("runs")] == [3] * 5
        private = [*map(token_file, ROLES), *(tmp_path / "data").glob("reknit.db*")]
        assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
        second.process.terminate()
        assert second.process.wait(120) == 0


def test_a_taken_port_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert "Address already in use" in refusal(tmp_path, "--port", port)
        with own_process(tmp_path, "--grpc-port", port) as server:
            assert "gRPC is off" in server.get("status")["warnings"][0]


@pytest.mark.parametrize(("asked", "given"), [(None, 0), (4317, 4317)])
def test_with_any_port_for_http_grpc_takes_any_too_unless_it_has_its_own(tmp_path, monkeypatch, asked, given):
    server = Mock(side_effect=InterruptedError)
    monkeypatch.setattr(run, "Server", server)
    storage = SimpleNamespace(url=f"sqlite:///{tmp_path}/reknit.db", owned=nullcontext)
    with pytest.raises(InterruptedError):
        run.serve(Config(), storage, load_tokens(), "127.0.0.1", 0, asked, print, None)
    assert server.call_args.args[2] == given


def test_a_wrong_configuration_stops_the_start(tmp_path):
    (tmp_path / "reknit.yaml").write_text("policy:\n  mdoe: live\n")
    assert refusal(tmp_path) == "reknit.yaml:2: policy.mdoe: unknown key 'mdoe'; did you mean 'mode'?\n"


def test_a_damaged_database_is_explained_and_left_alone(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/reknit.db").write_text("not a database " * 100)
    assert "Cannot open the database" in refusal(tmp_path)
    assert (tmp_path / "data/reknit.db").read_text() == "not a database " * 100
