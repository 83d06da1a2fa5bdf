import json

from typer.testing import CliRunner

from reknit.cli import app
from reknit.demo.proxied import scenario


def test_an_agent_with_no_reknit_in_it_is_healed(monkeypatch):
    monkeypatch.setattr(scenario, "_RATE", 30.0)
    result = CliRunner().invoke(app, ["demo", "--scenario", "gateway", "--json"])
    assert result.exit_code == 0, result.output
    incidents = json.loads(result.stdout)["incidents"]
    assert ("model_errors", "healed") in [(one["failure"], one["verdict"]) for one in incidents]
