from testkit.helpers import eventually
from tests.end_to_end.system import running


def test_killing_the_supervisor_at_each_stage_gives_one_incident_and_one_cure():
    with running() as system:
        system.break_tool()
        system.crash_and_restart()  # before detection

        cured = system.incident_with("cure")
        system.crash_and_restart()

        judged = system.incident_with("verdict")
        system.crash_and_restart()

        system.next_calls(100)
        assert system.next_calls(100).count("fallback") > 60
        [incident] = system.incidents()
        assert incident["id"] == cured["id"]
        assert [treatment["id"] for treatment in incident["treatments"]] == [cured["treatments"][0]["id"]]
        assert (incident["verdict"], incident["verdict_at"]) == ("healed", judged["verdict_at"])


def test_a_lease_runs_out_while_the_supervisor_is_dead():
    with running(cure={"break_circuit": {"for": "6s"}}) as system:
        system.break_tool()
        eventually(lambda: "fallback" in system.served())
        system.sandbox.kill("supervisor")

        assert "fallback" in system.next_calls(20)
        eventually(lambda: "fallback" not in system.next_calls(50))
        system.sandbox.check()
