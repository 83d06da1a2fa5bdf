import json

from typer.testing import CliRunner

from reknit.cli import app
from reknit.demo.rollout import agent, scenario


def test_one_change_is_proved_and_another_is_stopped(monkeypatch):
    # Without chance in the answers, neither verdict can be the rare wrong one.
    monkeypatch.setattr(scenario, "_HELPFUL", {agent.PROMPTS["v1"]: 1.0, agent.PROMPTS["v2"]: 0.0})
    monkeypatch.setattr(scenario, "_MARGIN", 0.3)
    monkeypatch.setattr(scenario, "_RATE", 40.0)
    result = CliRunner().invoke(app, ["demo", "--scenario", "rollout", "--json"])
    assert result.exit_code == 0, result.output
    rollouts = json.loads(result.stdout)["rollouts"]
    assert [(one["change"]["kind"], one["verdict"]) for one in rollouts] == [("model", "proved"), ("prompt", "harmful")]
    assert rollouts[0]["monthly_saving_usd"] > 0
