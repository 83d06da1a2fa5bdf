"""What befalls the supervisor or its store is never held against a service, or its cure."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
from sqlalchemy.exc import OperationalError

from reknit.config.model import Config
from reknit.protocol.approvals import Question
from reknit.store.approvals import ApprovalStore
from reknit.store.state import StateStore
from reknit.supervisor import Supervisor
from reknit.supervisor.approvals import Approvals
from reknit.supervisor.controls import Controls
from testkit.simulated import behaviours as agent
from testkit.simulated.world import World
from tests.supervisor.worlds import judged, opened, sick

IMPATIENT = {"failures": {"telemetry_silence": {"after": "20s"}}}


def full_disk():
    return patch.object(StateStore, "commit", side_effect=OperationalError("", None, OSError("The disk is full.")))


@contextmanager
def unheard(world):
    """The runs go on, their spans are lost, and their starts wait in the guard."""
    world.pulling = world.exporting = False
    with patch.object(world, "tick"):
        yield
    world.pulling = world.exporting = True


def cured(state_store, **options):
    world = sick(state_store=state_store, **options)
    assert world.run(300, until=lambda: world.leases)
    return world


@pytest.mark.parametrize("seed", range(3))
def test_runs_whose_spans_were_lost_in_an_outage_do_not_count_against_a_cure(state_store, seed):
    world = cured(state_store, seed=seed)
    world.run(1)
    with unheard(world):
        world.run(150)
    world.restart()
    assert (judged(world).verdict, world.told("page")) == ("healed", [])


def test_a_control_that_could_not_be_stored_is_not_done_later(state_store):
    world = cured(state_store)
    [lease] = world.leases
    with full_disk(), pytest.raises(OperationalError):
        Controls(world.supervisor, "on-call").revert(lease)
    world.run(5)
    assert (list(world.leases), state_store.actions()) == ([lease], [])


def test_a_control_that_breaks_halfway_leaves_nothing(state_store):
    world = cured(state_store)
    [lease] = world.leases
    with patch.object(Controls, "_record", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
        Controls(world.supervisor, "on-call").revert(lease)
    world.run(5)
    assert list(world.leases) == [lease]


def test_a_full_disk_is_not_taken_for_silence(state_store):
    world = World(agent.sick_tool(), {}, state_store=state_store).warm_up()

    def tick():
        with pytest.raises(OperationalError):
            world.supervisor.tick()
            raise OperationalError("", None, OSError("This turn had nothing to store."))

    world.exporting = False
    with full_disk(), patch.object(world, "tick", tick):
        world.run(300, step=5)
    world.exporting = True
    world.run(10)
    assert world.incidents == []


def test_nor_is_one_that_refuses_telemetry_and_still_has_room_for_an_incident(state_store):
    world, refusal = World(agent.sick_tool(), {}, state_store=state_store), None
    world.supervisor = Supervisor(Config(), world.source, state_store, refusal=lambda: refusal, clock=lambda: world.now)
    world.warm_up()
    world.exporting, refusal = False, "The disk is full."
    world.run(300, step=5)
    assert (world.incidents, world.supervisor.evidence_error) == ([], refusal)
    refusal = None
    world.step = 5
    assert opened(world, 600).failure == "telemetry_silence"


@pytest.mark.parametrize("seconds", [40, 420])
def test_a_supervisor_that_is_suspended_in_the_middle_of_a_turn_sees_no_silence(state_store, seconds):
    world = World(agent.sick_tool(), IMPATIENT, state_store=state_store)
    world.tick = world.supervisor._turn
    world.run(30)
    loop = world.supervisor._loop
    read = loop.read

    def read_and_be_suspended():
        arrived = read()
        world.now += seconds
        return arrived

    with patch.object(loop, "read", read_and_be_suspended):
        world.tick()
    world.run(30)
    assert world.incidents == []


def test_a_service_that_was_scaled_down_while_idle_is_not_silent_after_a_reload(state_store):
    world = World(agent.sick_tool(), {}, state_store=state_store).warm_up(200)
    world.rate = 0
    world.run(600, step=10)
    world.pulling = False  # with no goodbye
    world.run(3600, step=30)
    world.supervisor.reconfigure(Config())
    world.run(600, step=10)
    assert world.incidents == []


def test_an_answer_is_stored_with_its_record_and_its_resolve_or_not_at_all(state_store):
    approvals = Approvals(
        World(agent.sick_tool(), state_store=state_store).supervisor, ApprovalStore(state_store._database)
    )
    approvals.ask(Question(id="q", service="shop", tool="refund", explanation="Why.", timeout=600))
    with full_disk(), pytest.raises(OperationalError):
        approvals.decide("q", "approved", "on-call")
    assert approvals.get("q").state == "pending"
    approvals.decide("q", "approved", "on-call")
    assert [action.action for action in state_store.actions()] == ["approve"]
    assert [message.kind for _, message in state_store.outbox()] == ["page", "resolve"]
