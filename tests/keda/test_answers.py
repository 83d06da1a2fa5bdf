"""The scaler over real gRPC, evidence and state store. With no supervisor's loop, a test sets the scene."""

import asyncio
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reknit.config.model import Config
from reknit.config.tokens import load_tokens
from reknit.protocol import names
from reknit.protocol.leases import Pull
from reknit.protocol.records import Scope
from reknit.server.keda import Scaler, calls
from reknit.store.database import Database
from reknit.store.incidents import AppliedCure, Incident, Judgement
from reknit.store.state import StateChanges, StateStore
from reknit.supervisor.cluster.fleet import Fleet
from reknit.supervisor.monitor import memory_key
from testkit.telemetry import guarded_run
from tests.evidence.sources import SOURCES
from tests.keda.client import connected

CONFIG = {
    "failures": {"slow_calls": {"over_seconds": 0.4}, "Waited Long": {"bad": {"queue.seconds": {"over": 5}}}},
    "services": {"other": {"failures": {"tool_errors": {"enabled": False}}}},
}
RATE = {"measure": "runs_per_second"}
everywhere = pytest.mark.parametrize("scene", ["sqlite", "postgresql", "signoz"], indirect=True)


class Scene:
    def __init__(self, source, database):
        self.source, self.database, self.state_store, self.guards = source, database, StateStore(database), []
        self.supervisor = SimpleNamespace(
            config=Config.model_validate(CONFIG), clock=source.now, agents=lambda: self.guards, evidence_error=None
        )
        self.supervisor.fleet = Fleet()
        self.tokens, self.evidence = load_tokens(), source.evidence

    def guard(self, runs_open=0, service="shop", environment="default"):
        self.guards.append(SimpleNamespace(service=service, environment=environment, runs_open=runs_open))

    def runs(self, count, ago=60, **options):
        start = self.source.now() - ago
        self.source.send([span for _ in range(count) for span in guarded_run(start=start, **options)])

    def incident(self, failure="runaway_loop", verdict="none", **fields):
        judgement = Judgement(design="holdout", verdict=None if verdict == "pending" else verdict)
        times = {"started_at": 1, "deadline": 2, "expires_at": 3, "seconds": 1}
        cure = AppliedCure(id="t", incident_id="i1", cure="limit_runs", holdout=0.2, judgement=judgement, **times)
        incident = Incident(
            id="i1",
            service="shop",
            environment="default",
            failure=failure,
            target_kind="run",
            target="answer",
            state="proposed",
            summary="",
            onset=1,
            opened_at=1,
            limit=0.05,
            trace_id="",
            treatments=() if verdict == "none" else (cure,),
        )
        self.state_store.commit(StateChanges(incidents={"i1": replace(incident, **fields)}))


@contextmanager
def listening(services):
    async def start():
        server = grpc.aio.server(handlers=[Scaler(services)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        return server, port

    with closing(asyncio.new_event_loop()) as loop:
        server, port = loop.run_until_complete(start())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            asyncio.run_coroutine_threadsafe(server.stop(1), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


@pytest.fixture
def scene(request, tmp_path):
    name = getattr(request, "param", "sqlite")
    options = {"url": f"sqlite:///{tmp_path}/evidence.db"} if name == "sqlite" else {}
    with SOURCES[name](request, **options) as source, closing(Database(f"sqlite:///{tmp_path}/own.db")) as database:
        yield Scene(source, database)


@pytest.fixture
def keda(stubs, scene):
    with listening(scene) as address, connected(stubs, address, scene.tokens["viewer"]) as keda:
        yield keda


@everywhere
def test_each_measure_is_a_total_for_one_service(scene, keda):
    scene.runs(9)
    scene.runs(3, tool_fails=True, stamp={"queue.seconds": 9})
    scene.runs(2, ago=200)
    scene.runs(2, environment="staging")
    scene.runs(2, service="other")
    scene.runs(2, stamp={names.FORK_OF: "ab"})
    for runs_open, where in ((4, {}), (2, {}), (50, {"service": "other"}), (7, {"environment": "staging"})):
        scene.guard(runs_open, **where)
    assert (keda.value(), keda.value(environment="staging"), keda.active()) == (6, 7, True)
    assert keda.value(**RATE) == (12 + 6) / 120
    assert keda.value(**RATE, window="5m") == (14 + 6) / 300
    assert keda.value(measure="model_calls_per_second") == keda.value(measure="tool_calls_per_second") == 12 / 120
    assert keda.value(measure="tool_errors") == keda.value(measure="tool_errors", of="search") == 3 / 120
    assert keda.value(measure="slow_calls") == keda.value(measure="slow_calls", of="gpt-4o") == 12 / 120
    assert keda.value(measure="Waited Long") == 9 / 120
    # Nothing is bad, but the workers are busy, so they must not go to zero.
    assert (keda.value(measure="slow_calls", of="search"), keda.active(measure="slow_calls", of="search")) == (0, True)


def test_short_runs_keep_the_workers_active_between_two_of_them(scene, keda):
    scene.runs(1)
    scene.guard(0)
    assert (keda.value(), keda.active()) == (0, True)


def test_an_absurd_count_from_a_guard_still_fits_the_reply(scene, keda):
    scene.runs(1)
    scene.guard(-5)
    scene.guard(10**400)
    assert keda.value() == 10**6


def test_the_spec_needs_no_evidence(scene, keda):
    scene.supervisor.evidence_error = "down"
    spec = keda.spec(targetValue="0.25", measure="Waited Long")
    assert (spec.metricName, spec.targetSize, spec.targetSizeFloat) == ("reknit-waited-long", 1, 0.25)


@pytest.mark.parametrize(
    "incident",
    [
        {"state": "proposed"},
        {"state": "escalated", "failure": "cost_spike"},
        {"state": "verifying", "verdict": "pending"},
        {"state": "treating", "verdict": "contained"},
        {"state": "probation"},  # the lease ran out, and no recovery has been measured
        {"state": "escalated", "failure": "context_overload", "symptoms": ("slow_calls", "cost_spike on answer")},
    ],
)
def test_no_figure_is_given_while_waste_is_uncured(scene, keda, incident):
    scene.runs(2)
    scene.guard(100)
    scene.incident(**incident)
    for measure in ({}, RATE, {"measure": "tool_errors"}, {"scaleToZero": "true"}):
        assert keda.refusal(**measure).startswith("FAILED_PRECONDITION: The workers of shop are held")
    assert "incident i1" in keda.refusal() and keda.spec().targetSize == 2


@pytest.mark.parametrize(
    "incident",
    [
        {"state": "treating", "verdict": "healed"},
        {"state": "probation", "recovered_at": 5},
        {"state": "closed", "closed_at": 5},
        {"failure": "slow_calls"},
        {"failure": "cost_spike", "target_kind": "session"},
        {"service": "other"},
        {"environment": "staging"},
    ],
)
def test_other_incidents_hold_nothing(scene, keda, incident):
    scene.runs(2)
    scene.guard(100)
    scene.incident(**incident)
    assert keda.value() == 100


@everywhere
def test_missing_evidence_is_an_error_and_never_zero(scene, keda):
    assert keda.refusal(**RATE, scaleToZero="true").startswith("NOT_FOUND: Nothing has ever come from shop")
    scene.source.wait(20)
    scene.runs(6)
    assert keda.value(**RATE) == 0.05
    assert "only guards can count" in keda.refusal(scaleToZero="true")  # as just after a restart
    with scene.source.failing():
        assert keda.refusal(**RATE, scaleToZero="true").startswith("UNAVAILABLE")
    scene.supervisor.evidence_error = "The collector is behind."
    assert keda.refusal(**RATE) == "UNAVAILABLE: The collector is behind."
    scene.supervisor.evidence_error = None
    scene.source.wait(300)
    assert "set scaleToZero" in keda.refusal(**RATE)
    scene.guard(0)
    for measure in ({}, RATE):
        assert "their telemetry has not come" in keda.refusal(**measure, scaleToZero="true")


@everywhere
def test_zero_is_given_for_workers_that_are_known_to_be_idle(scene, keda):
    scene.guard(0)
    scene.source.send(metrics_of="shop")
    scene.source.wait(60)
    assert (keda.value(), keda.value(**RATE), keda.active()) == (0, 0, False)
    scene.guard(3)  # and now runs are under way, of which no span tells
    assert keda.value() == 3
    assert keda.refusal(**RATE).startswith("UNAVAILABLE")


def test_short_runs_whose_spans_are_lost_are_not_taken_for_none(scene, keda):
    scene.guard(0)
    scene.source.send(metrics_of="shop")
    for started in (0, 40):
        scene.source.wait(20)
        pull = Pull(agent="a", service="shop", environment="default", runs_started=started)
        scene.supervisor.fleet.record(pull, scene.source.now())
    assert "their telemetry has not come" in keda.refusal(**RATE)


@everywhere
def test_silence_is_zero_if_the_workers_may_all_go_and_none_vanished(scene, keda):
    scene.runs(1)
    scene.state_store.commit(StateChanges(memory={memory_key(Scope("shop")): {}}))
    scene.source.wait(86400)
    assert (keda.value(scaleToZero="true"), keda.active(scaleToZero="True")) == (0, False)
    assert keda.refusal(scaleToZero="true", environment="prod").startswith("NOT_FOUND")
    scene.incident("telemetry_silence")
    assert keda.refusal(scaleToZero="true").startswith("UNAVAILABLE: The telemetry of shop has stopped")


def test_a_ledger_that_cannot_be_read_is_not_taken_for_no_incident(scene, keda):
    scene.runs(1)
    with scene.database.write() as connection:
        connection.exec_driver_sql("DROP TABLE incidents")
    assert keda.refusal(**RATE).startswith("UNAVAILABLE: The store failed")


def test_every_call_needs_the_viewer_token(scene, keda):
    others = [(scene.tokens[role], "PERMISSION_DENIED") for role in ("agent", "webhook", "operator")]
    for token, status in [(None, "UNAUTHENTICATED"), ("", "UNAUTHENTICATED"), ("rk_é", "UNAUTHENTICATED"), *others]:
        refusal = keda.refusal(tokenFromEnv=token, measure="no such")
        assert refusal.startswith(status) and not (token and token in refusal)
        ref = keda.ref(tokenFromEnv=token)
        with pytest.raises(grpc.RpcError, match=status):
            keda.stub.GetMetricSpec(ref)
        with pytest.raises(grpc.RpcError, match=status):
            next(keda.stub.StreamIsActive(ref))
    assert keda.spec(tokenFromEnv=None, token=scene.tokens["viewer"] + ",the-old-one\n").targetSize == 2


@pytest.mark.parametrize(
    ("metadata", "advice"),
    [
        ({"service": None}, "needs the key 'service'"),
        ({"enviroment": "prod"}, "did you mean 'environment'?"),
        ({"measure": "runs_per_sec"}, "did you mean 'runs_per_second'?"),
        ({"measure": "tool_errors", "service": "other"}, "unknown measure"),
        ({"measure": "runaway_loop"}, "never scaled on"),
        ({"measure": "context_overload"}, "set failures.context_overload.over_tokens"),
        ({"of": "search"}, "whole service"),
        ({"measure": "Waited Long", "of": "search"}, "has no target"),
        *(({"targetValue": text}, "targetValue") for text in (None, "0", "-1", "nan", "inf", "two", "1,5")),
        *(({"window": text}, "from 1m to 1h") for text in ("120", "5s", "2d")),
        ({"scaleToZero": "yes"}, '"true" or "false"'),
        ({"of": "x" * 70_000}, "at most 64 KiB"),
    ],
)
def test_a_mistake_in_the_trigger_is_named(keda, metadata, advice):
    refusal = keda.refusal(**metadata)
    assert refusal.startswith("INVALID_ARGUMENT") and advice in refusal


def test_the_stream_tells_of_each_change_and_ends_on_an_error(scene, keda, monkeypatch):
    monkeypatch.setattr(calls, "PUSH_EVERY", 0.02)
    scene.guard(0)
    scene.source.send(metrics_of="shop")
    stream = keda.stub.StreamIsActive(keda.ref(), timeout=60)
    assert next(stream).result is False
    scene.guard(1)
    assert next(stream).result is True
    scene.supervisor.evidence_error = "down"
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        next(stream)
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        next(keda.stub.StreamMetricSpec(keda.ref()))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(st.sampled_from(["service", "environment", "measure", "of", "window", "x"]), st.text(), max_size=2),
    st.binary(max_size=40),
)
def test_junk_gets_a_status_of_the_scalers_own(keda, metadata, junk):
    assert keda.answer(**metadata) in ("INVALID_ARGUMENT", "NOT_FOUND")
    with pytest.raises(grpc.RpcError, match=r"INVALID_ARGUMENT|UNAUTHENTICATED"):
        keda.channel.unary_unary("/externalscaler.ExternalScaler/GetMetrics")(junk)
