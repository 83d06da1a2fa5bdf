"""Which runs of a busy service each source reads."""

import re
from dataclasses import replace
from itertools import count
from random import Random
from types import SimpleNamespace

import pytest

from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.sampler import MAX_TARGETS, WINDOW, Census, Count, Sampler
from reknit.evidence.samples import Share, Target
from reknit.evidence.signoz.sampled import SampledArrivals, sample_filter
from reknit.measures.modes import BUILT_IN
from reknit.protocol import names, sampling
from reknit.protocol.records import Scope
from reknit.protocol.sampling import MAX_LEVEL, SESSION_RUNS, depth, endings, id_in_session
from testkit.signoz import sources
from testkit.telemetry import START, span
from tests.evidence.sources import STORES

SHOP, SMALL = Scope("shop's (busy)"), Scope("shop's (busy)", "staging")
REFUND = Target(names.TOOL, "refund")


def census(rates, bad=None):
    streams = {
        key if len(key) == 2 and not isinstance(key, Scope) else (key, None): rate for key, rate in rates.items()
    }
    counts = {stream: Count(rate * WINDOW, (bad or {}).get(stream, 0) * WINDOW) for stream, rate in streams.items()}
    return Census(counts, {scope: count.spans / 4 for (scope, target), count in counts.items() if not target})


def read_rate(sampler, rates):
    return sum(
        rate / (sampler.samples[scope].one_in() if scope in sampler.samples else 1) for scope, rate in rates.items()
    )


def test_endings_and_depths_agree():
    ids = [f"{number:016x}" for number in (*range(1, 700), 0x7000, 0x8000, 0x30000)]
    for level in range(MAX_LEVEL + 1):
        assert [one for one in ids if one.endswith(tuple(endings(level)))] == [
            one for one in ids if depth(one) >= level
        ]
    assert {depth("log-7"), depth("1"), depth("00X1"), depth("1_11")} == {MAX_LEVEL}


def test_a_session_whose_every_run_has_a_new_process_is_sampled_run_by_run(monkeypatch):
    bits = Random(0)
    monkeypatch.setattr(sampling, "os", SimpleNamespace(getpid=count(10**9).__next__))
    ids = [id_in_session(bits.getrandbits(64), "the one tenant") for _ in range(SESSION_RUNS)]
    assert 15 < sum(depth(f"{one:016x}") >= 1 for one in ids) < 35


def test_a_sessions_first_runs_are_read_together_and_its_later_ones_apart():
    bits = Random(0)
    for number in range(SESSION_RUNS):
        id_in_session(1, f"a process's first runs, {number}")
    ids = [id_in_session(bits.getrandbits(64), "the only session of its test") for _ in range(SESSION_RUNS + 400)]
    assert len(set(ids)) == len(ids)
    assert len({one & 0xFFFF for one in ids[:SESSION_RUNS]}) == 1
    assert 70 < sum(depth(f"{one:016x}") >= 2 for one in ids[SESSION_RUNS:]) < 130
    firsts = (id_in_session(bits.getrandbits(64), f"sampling {number}") for number in range(400))
    assert 70 < sum(depth(f"{one:016x}") >= 2 for one in firsts) < 130


def test_a_run_counts_only_if_its_depth_has_been_read_since_it_began():
    share = Share().at(3, 100).at(1, 200)
    assert [share.has(run_depth, 199) for run_depth in range(4)] == [False, False, False, True]
    assert [share.has(run_depth, 201) for run_depth in range(4)] == [False, True, True, True]


@pytest.mark.parametrize("seed", range(5))
def test_any_fleet_is_read_within_the_budget_and_steadily(seed):
    random, sampler = Random(seed), Sampler()
    rates = {Scope(f"service {number}"): 10 ** random.uniform(-2, 5) for number in range(10**seed % 1001)}
    rates[SHOP] = 100_000
    sampler.choose(census(rates), 500, 0)
    first = {scope: sample.level() for scope, sample in sampler.samples.items()}
    assert 100 < read_rate(sampler, rates) <= 500
    sampler.choose(census({scope: rate * 1.1 for scope, rate in rates.items()}), 500, 10)
    assert sum(sample.level() != first.get(scope) for scope, sample in sampler.samples.items()) <= len(rates) // 50


def test_traffic_within_the_budget_is_read_whole_and_a_quiet_service_is_again():
    sampler = Sampler()
    sampler.choose(census({SHOP: 490}), 500, 0)
    assert sampler.samples == {}
    sampler.choose(census({SHOP: 5000, SMALL: 20}), 500, 10)
    assert {scope: sample.one_in() for scope, sample in sampler.samples.items()} == {SHOP: 16}
    sampler.choose(census({}), 500, 20)
    assert not sampler.is_sampling
    sampler.choose(census({}), 500, 4000)
    assert sampler.samples == {}


def test_a_small_service_in_trouble_gets_more_of_a_crowded_budget():
    sampler, rates = Sampler(), {Scope(f"service {number}"): 100 for number in range(1000)} | {SMALL: 5}
    sampler.choose(census(rates), 500, 0)
    assert sampler.samples[SMALL].one_in() == 16
    sampler.choose(census(rates, {(SMALL, None): 1}), 500, 10)
    assert sampler.samples[SMALL].one_in() == 1


def test_ids_in_the_names_of_tools_do_not_crowd_out_a_rare_one():
    sampler = Sampler()
    for now in (0, 10):
        once = {(SHOP, Target(names.TOOL, f"order {now} {number}")): 1 / WINDOW for number in range(10 * MAX_TARGETS)}
        sampler.choose(census({SHOP: 100_000, (SHOP, REFUND): 0.2, **once}), 500, now)
    assert sampler.samples[SHOP].targets == {REFUND: Share()}


def test_a_tool_that_is_called_once_a_minute_and_fails_takes_the_place_of_a_healthy_one():
    sampler = Sampler()
    rates = {SHOP: 100_000} | {(SHOP, Target(names.TOOL, f"tool {number}")): 0.2 for number in range(MAX_TARGETS)}
    once = {(SHOP, REFUND): 1 / WINDOW}
    for now in (0, 70):
        sampler.choose(census(rates | once), 500, now)
    assert REFUND not in sampler.samples[SHOP].targets
    sampler.choose(census(rates | once, once), 500, 140)
    assert sampler.samples[SHOP].level(REFUND) == 0


def test_the_filter_for_a_thousand_services_is_one_that_clickhouse_takes():
    sampler = Sampler()
    rates = {Scope(f"a-service-with-a-long-name-{number}"): 1.01**number for number in range(1000)}
    sampler.choose(census(rates), 500, 0)
    text = sample_filter(sampler.samples)
    assert len(text) < 100_000
    assert len(re.findall("REGEXP", text)) < 100  # each becomes some hundred characters of SQL


class Store:
    def __init__(self, database):
        self.now = START
        self.evidence = EmbeddedEvidence(database, lambda: self.now)
        self.evidence.budget = 20
        self.feed = self.evidence.follow(self.now, BUILT_IN)
        self.send = self.evidence.add

    def read(self, seconds):
        self.now += seconds
        batch = self.feed.read()
        self.samples = batch.samples
        return list(batch.spans)


class SigNoz:
    def __init__(self, source):
        self.source = source
        self.now = source.now()
        self.arrivals = SampledArrivals(source.client, BUILT_IN, self.now, 10, budget=60)
        self.send = source.send

    def read(self, seconds):
        self.now += seconds
        spans = [one for records in self.arrivals.poll(self.now) for one in records]
        self.samples = self.arrivals.sampler.samples
        return spans


@pytest.fixture(params=[*STORES, "stand-in", pytest.param("real", marks=pytest.mark.live)])
def reader(request):
    if request.param in STORES:
        with STORES[request.param](request) as source:
            yield Store(source.database)
    elif request.param == "real" and not sources.IS_LIVE:
        pytest.skip("set SIGNOZ_URL, _API_KEY and _OTLP_HTTP")
    else:
        with (sources.live if request.param == "real" else sources.simulated)() as source:
            source.transport.exchanges = None
            yield SigNoz(source)


def a_run(bits, start, scope=SHOP, tool="search", odd=0):
    run_id = f"{bits.getrandbits(64) | odd:016x}"
    common = {names.RUN_ID: run_id, names.RUN_NAME: "answer"}
    place = {"start": start, "service": scope.service, "environment": scope.environment}
    own = span("answer", {**common, names.KIND: names.RUN}, span_id=run_id, duration=0.5, **place)
    calls = ({names.KIND: names.MODEL_CALL, names.MODEL: "large"}, {names.KIND: names.TOOL_CALL, names.TOOL: tool})
    return [*(span("call", common | call, parent=own, duration=0.1, **place) for call in calls), own]


def ids(spans):
    return sorted(one.span_id for one in spans)


def test_a_feed_reads_whole_runs_of_the_sample_of_a_rare_tool_and_of_a_small_service(reader):
    bits = Random()

    def traffic(runs):
        common = [one for _ in range(runs) for one in a_run(bits, reader.now)]
        rare = [one for _ in range(3) for one in a_run(bits, reader.now, tool="refund", odd=1)]
        return common, rare, a_run(bits, reader.now, SMALL, odd=1)

    for _ in range(2):
        reader.send([one for some in traffic(200) for one in some])
        reader.read(1)
    reader.read(10)
    level = reader.samples[SHOP].level()
    assert (level > 0, list(reader.samples), reader.samples[SHOP].level(REFUND)) == (True, [SHOP], 0)

    common, rare, small = traffic(40)
    model, tool, own = a_run(bits, reader.now, tool="refund", odd=1)
    reader.send([*common, *rare, *small, model, tool])
    first = reader.read(1)
    reader.send([own])
    read = [*first, *reader.read(1)]
    assert ids(read) == ids([*(one for one in common if depth(one.run_id) >= level), *rare, *small, model, tool, own])

    scored = {names.RUN_ID: own.run_id, names.KIND: names.SCORE, names.SCORE_NAME: "thumbs", names.SCORE_VALUE: 1}
    reader.send([score := replace(own, span_id="5" * 16, attributes=scored, start=reader.now, duration=0)])
    assert ids(reader.read(10)) == [score.span_id]


def test_a_late_span_of_the_sample_is_not_lost_when_the_sample_changes(reader):
    bits = Random()
    late = [replace(one, attributes=one.attributes | {names.RUN_ID: "f0000"}) for one in a_run(bits, reader.now)]
    reader.read(100)
    reader.send([one for _ in range(70) for one in a_run(bits, reader.now)])
    reader.read(1)
    reader.send([*late, *(one for _ in range(300) for one in a_run(bits, reader.now))])
    read = [*reader.read(1), *reader.read(1), *reader.read(10)]
    assert reader.samples[SHOP].level() > 0
    assert ids(one for one in read if one.run_id == "f0000") == ids(late)
    assert len(set(ids(read))) == len(read)


def test_spend_counts_the_runs_that_the_feed_leaves_out(store):
    reader, bits = Store(store.database), Random(1)
    read = []
    for _ in range(4):
        reader.send([one for _ in range(200) for one in a_run(bits, reader.now)])
        read += reader.read(1)
    assert reader.samples[SHOP].level() > 0
    assert len(read) < 2400
    (spend,) = reader.evidence.spend("service")
    assert (spend.runs, spend.model_calls) == (800, 800)
