from reknit.protocol import names
from testkit.helpers import eventually
from tests.end_to_end.system import running


def test_a_failing_tool_is_cured_and_measured_and_the_cure_leaves_a_trace():
    with running() as system:
        assert system.incidents() == []
        assert "fallback" not in system.served()
        system.break_tool()
        incident = system.incident_with("verdict")

        assert (incident["failure"], incident["target"]) == ("tool_errors", "search")
        assert (incident["cure"], incident["verdict"]) == ("break_circuit", "healed")
        assert incident["opened_at"] <= incident["cured_at"] <= incident["verdict_at"]
        judgement = incident["treatments"][0]["judgement"]
        assert judgement["treated"]["share"] == 0 < judgement["holdout"]["share"]
        assert system.next_calls(100).count("fallback") > 60

        [heal] = eventually(lambda: [span for span in system.own_spans(incident) if span.name == names.HEAL_SPAN])
        assert heal.attributes[names.INCIDENT] == incident["id"]
        assert heal.links
        for link in heal.links:
            cause = system.get(f"/api/v1/runs/{link.trace_id}")["spans"]
            assert any(span["error"] and span["attributes"].get(names.TOOL) == "search" for span in cause)


def test_by_default_a_cure_is_only_proposed():
    with running(mode=None) as system:
        system.break_tool()
        assert system.incident_with("proposal")["proposal"]["cure"] == "break_circuit"
        system.next_calls(100)
        [incident] = system.incidents()
        assert (incident["state"], incident["cure"], incident["treatments"]) == ("proposed", None, [])
        assert "fallback" not in system.served()


def test_a_cure_that_changes_nothing_is_not_called_healed():
    with running(cure={"set_knob": {"values": {"read_by_nobody": 1}}}) as system:
        system.break_tool()
        incident = system.incident_with("verdict")
        assert (incident["cure"], incident["verdict"]) == ("set_knob", "failed")
