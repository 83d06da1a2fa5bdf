from reknit.measures.modes import BUILT_IN
from reknit.protocol import names
from testkit.recorded_traffic import traffic


def test_history_holds_each_span_of_its_time_once_up_to_the_last_moment(source):
    began = source.now()
    source.send(traffic(2, guarded=True, start=began - 9000))
    wanted = []
    for start in (began - 3000, began - 4):
        wanted += [*traffic(2, guarded=True, start=start), *traffic(2, service="desk", start=start)]
    source.send(wanted)
    source.wait(1)
    found = [one for batch in source.evidence.history(began - 3600, BUILT_IN) for one in batch.spans]
    assert sorted(one.span_id for one in found) == sorted(one.span_id for one in wanted)
    assert [one.attributes[names.RUN_TOOL_CALLS] for one in found if one.service == "desk" and one.closes_run] == [
        1
    ] * 4
