from reknit.config.load import parse_config
from reknit.protocol import names
from reknit.protocol.records import Log
from testkit.recorded_traffic import traffic

MEASURES = parse_config("failures: {disk: {signal: logs, bad: {'@body': {contains: full}}}}").all_measures()


def test_history_holds_each_record_of_its_time_once_up_to_the_last_moment(source):
    source.send(traffic(2, guarded=True, start=source.now() - 10))
    source.wait(100)
    since = source.now()
    wanted = []
    for pause in (10, 700):
        source.wait(pause)
        start = source.now() - 4
        spans = [*traffic(2, guarded=True, start=start), *traffic(2, service="desk", start=start)]
        source.send(spans, [Log(service="shop", time=start, body="disk full")])
        wanted += spans
    source.wait(1)
    batches = list(source.evidence.history(since, MEASURES))
    found = [one for batch in batches for one in batch.spans]
    assert sorted(one.span_id for one in found) == sorted(one.span_id for one in wanted)
    unguarded_runs = [one for one in found if one.service == "desk" and one.closes_run]
    assert [one.attributes[names.RUN_TOOL_CALLS] for one in unguarded_runs] == [1] * 4
    assert [log.body for batch in batches for log in batch.logs] == ["disk full"] * 2
