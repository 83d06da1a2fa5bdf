"""What is particular to following SigNoz. The evidence contract has the rest."""

import threading
from contextlib import suppress
from dataclasses import replace

import pytest

from reknit.config.load import parse_config
from reknit.evidence.protocol import EvidenceError
from reknit.evidence.signoz import arrivals, client
from reknit.evidence.signoz.arrivals import Arrivals
from reknit.evidence.signoz.client import Client
from reknit.evidence.signoz.fields import SELECTED, TYPES
from reknit.evidence.signoz.filters import COLUMNS
from reknit.evidence.signoz.health import Sampling, check_access
from reknit.evidence.signoz.selection import MeasuredRecords
from reknit.measures.modes import BUILT_IN
from reknit.measures.predicates import Test, keys
from reknit.protocol import names, signs
from reknit.protocol.records import Scope
from testkit.helpers import eventually
from testkit.signoz.sources import simulated
from testkit.signoz.stand_in import KEY, VIEWER_KEY
from testkit.telemetry import guarded_run, span

STEP = {names.KIND: names.STEP}


def following(source):
    arrivals = Arrivals(source.client, MeasuredRecords(BUILT_IN), source.now(), source.evidence.lag)
    return lambda: [record for records in arrivals.poll(source.now()) for record in records]


def failure_of(feed):
    try:
        feed.read()
    except EvidenceError as error:
        return str(error)


def test_a_poll_that_finds_nothing_new_is_one_request_and_reads_no_span(source):
    poll = following(source)
    source.send([one for _ in range(50) for one in guarded_run(start=source.now())])
    assert len(poll()) == 150
    before = source.client.requests, source.server.rows_given
    for _ in range(9):
        source.wait(1)
        assert poll() == []
    assert (source.client.requests, source.server.rows_given) == (before[0] + 9, before[1])


def test_a_long_span_does_not_make_it_read_its_short_neighbours_again(source):
    poll, began = following(source), source.now()
    source.send([span("quick", STEP, start=began, duration=0.1) for _ in range(200)])
    poll()
    source.wait(40)
    source.send([span("slow", STEP, start=began, duration=40)])
    assert [one.name for one in poll()] == ["slow"]
    assert source.server.rows_given == 201


def test_a_backlog_is_dated_by_when_it_came_and_not_by_when_it_was_read(source):
    poll, began = following(source), source.now()
    poll()
    source.send([span("slow clock", STEP, start=began - 5), span("in the outage", STEP, start=began + 20)])
    source.wait(300)
    assert [one.received for one in poll()] == [began, began + 21]


def test_signs_are_read(source):
    poll = following(source)
    of_calls = {signs.ANSWER: signs.REFUSED, signs.SYSTEM_FINGERPRINT: "ab-cd", signs.RESULTS_TOKENS: 9000}
    of_both = {signs.RUN_SERVED: False, signs.RUN_UNSERVED: signs.BAD_ANSWER}
    tool, model, run = guarded_run(start=source.now(), stamp=of_both)
    model = replace(model, attributes=model.attributes | of_calls)
    source.send([tool, model, replace(run, attributes=run.attributes | {signs.RUN_EMPTY_TOOLS: "search"})])
    found = {one.kind: one.attributes for one in poll()}
    assert found[names.MODEL_CALL].items() >= (of_calls | of_both).items()
    assert found[names.RUN].items() >= (of_both | {signs.RUN_EMPTY_TOOLS: "search"}).items()
    assert signs.RESULT not in found[names.TOOL_CALL]


def test_prompts_are_not_read(source):
    poll = following(source)
    tool, model, run = guarded_run(start=source.now())
    source.send([tool, replace(model, attributes={**model.attributes, "gen_ai.input.messages": "my secret"}), run])
    assert len(poll()) == 3
    assert "my secret" not in str(source.transport.exchanges)


def test_whatever_a_built_in_measure_reads_of_a_call_is_selected():
    for measure in BUILT_IN:
        used = {*keys(measure.event), *keys(measure.at(1).bad), *keys(measure.stopped), measure.target_key}
        of_runs = Test(names.KIND, "=", names.RUN) in measure.event.parts
        assert used <= {*COLUMNS, *(TYPES if of_runs else SELECTED)}, measure.id


def test_rows_that_share_a_time_are_paged_without_loss(source, monkeypatch):
    monkeypatch.setattr(client, "PAGE", 7)
    poll = following(source)
    for _ in range(2):
        spans = [span("same", STEP, start=source.now()) for _ in range(21)]
        source.send(spans)
        assert sorted(one.span_id for one in poll()) == [one.span_id for one in spans]


def test_a_large_read_is_shared_among_connections_and_gives_each_span_once(source, monkeypatch):
    monkeypatch.setattr(arrivals, "_ROWS_A_CONNECTION", 4)
    monkeypatch.setattr(arrivals, "_IDS_A_QUERY", 4)
    poll, together = following(source), threading.Barrier(2, timeout=60)
    waits = iter([together.wait] * 2)

    def meet(body, data):
        if body["requestType"] == "raw":
            next(waits, int)()
        return data

    source.server.tamper = meet
    for count in (60, 90, 30):  # new cells, cells that are mostly new, and cells that are mostly known
        spans = [span("step", STEP, start=source.now() + 12 * n / count, duration=n % 3) for n in range(count)]
        source.send(spans)
        assert sorted(one.span_id for one in poll()) == [one.span_id for one in spans]


def without_rows(body, data):
    for result in data["data"]["results"] if body["requestType"] == "raw" else ():
        result["rows"] = None
    return data


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (lambda body, data: data | {"warning": {"message": "results were truncated"}}, "truncated"),
        (lambda body, data: data | {"data": {"results": []}}, "cannot read"),
        (lambda body, data: {"type": "new"}, "cannot read"),
        (without_rows, "counted 3 records"),
    ],
)
@pytest.mark.parametrize("beside_known_spans", [False, True])
def test_a_doubtful_answer_is_an_error_and_loses_nothing(source, tamper, complaint, beside_known_spans):
    poll = following(source)
    if beside_known_spans:
        source.send([*guarded_run(start=source.now()), *guarded_run(start=source.now())])
        poll()
    source.send(guarded_run(start=source.now()))
    honest, source.server.tamper = source.server.tamper, tamper
    with pytest.raises(EvidenceError, match=complaint.replace("3", "[39]")):
        poll()
    source.server.tamper = honest
    assert len(poll()) == 3


def test_no_part_of_the_key_survives_in_a_long_warning(source):
    source.server.tamper = lambda body, data: data | {"warning": {"message": VIEWER_KEY * 100}}
    with pytest.raises(EvidenceError) as caught:
        source.evidence.runs(limit=1)
    assert "<the API key>".startswith(str(caught.value).partition("wrong: ")[2].replace("<the API key>", ""))


def test_while_signoz_hangs_reads_return_and_say_that_they_are_behind(source):
    feed, released = source.evidence.follow(source.now(), BUILT_IN), threading.Event()
    eventually(lambda: not feed.read().more)
    source.server.tamper = lambda body, data: released.wait(60) and data
    asked = len(source.server.requests)
    eventually(lambda: len(source.server.requests) > asked)
    source.wait(source.evidence.lag)
    assert (feed.read().more, feed.read().trouble) == (True, None)
    source.wait(2 * source.evidence.lag)
    assert "30 s behind" in feed.read().trouble
    released.set()
    eventually(lambda: not feed.read().more)
    assert feed.read().trouble is None


def test_a_query_that_takes_too_long_is_an_error():
    with simulated(timeout=0.2) as source:
        released = threading.Event()
        source.server.tamper = lambda body, data: released.wait(60) and data
        with pytest.raises(EvidenceError, match="did not answer within"):
            source.evidence.runs(limit=1)
        released.set()


def test_a_signoz_that_answers_but_takes_nothing_in_is_an_outage():
    with simulated(beat=5) as source:
        feed = source.evidence.follow(source.now(), BUILT_IN)
        source.wait(30)
        assert "heartbeat" in eventually(lambda: failure_of(feed))
        source.send(guarded_run(start=source.now()))

        def resumed():
            with suppress(EvidenceError):
                return not feed.read().more

        eventually(resumed)


def test_an_attribute_that_signoz_cannot_name_is_refused(source):
    measures = parse_config('failures: {mine: {bad: {"a\' OR 1=1": 2}}}').all_measures()
    with pytest.raises(EvidenceError, match="cannot filter on the attribute"):
        source.evidence.follow(source.now(), measures)


def test_a_run_links_to_its_trace(source):
    source.send(spans := guarded_run(start=source.now()))
    (run,) = source.evidence.runs(limit=1)
    assert run.trace_url == f"{source.server.url}/trace/{spans[0].trace_id}"


@pytest.mark.parametrize(("kept", "skewed"), [(100, False), (50, True)])
def test_a_sampler_shows_as_runs_that_began_and_are_not_there(source, kept, skewed):
    sampling, began = Sampling(source.evidence), source.now()
    source.send([one for number in range(kept) for one in guarded_run(start=began + number * 100 / kept)])
    for second in range(0, 135, 5):
        sampling.note({Scope("shop"): 7 + second}, began + second)
    (shop,) = sampling.check(began + 130)
    assert (shop.started, shop.found, shop.skewed) == (100, kept, skewed)


@pytest.mark.parametrize(
    ("key", "version", "problem", "warning"),
    [
        (VIEWER_KEY, "v0.138.0", "", ""),
        (KEY, "v0.135.1", "", "only reads"),
        (VIEWER_KEY, "v0.120.0", "Upgrade", ""),
        (VIEWER_KEY, "v1.2.0", "", "tested against"),
        ("a-mistyped-key", "v0.138.0", "Check the API key", ""),
    ],
)
def test_the_key_its_role_and_the_version_are_checked(signoz, key, version, problem, warning):
    signoz.version = version
    access = check_access(Client(signoz.url, key), signoz.url)
    for said, expected in ((access.problems, problem), (access.warnings, warning)):
        assert len(said) == bool(expected)
        assert expected in "".join(said)
    assert key not in repr(access)


@pytest.mark.parametrize("key", ["timestamp", "duration_nano", "trace_id"])
def test_an_attribute_with_the_name_of_a_column_blinds_nothing(source, key):
    poll = following(source)
    run = guarded_run(start=source.now())
    source.send([*run, span("anyone's", {key: "theirs"}, start=source.now(), service="other")])
    assert len(poll()) == 3
    assert len(source.evidence.run(run[0].trace_id).spans) == 3
