"""SigNoz's past, read as a feed would have read it, but with no sampling."""

from collections.abc import Iterator, Sequence

from reknit.evidence.protocol import Batch
from reknit.evidence.signoz.arrivals import STRIDE, Arrivals
from reknit.evidence.signoz.client import Client
from reknit.evidence.signoz.selection import MeasuredRecords
from reknit.evidence.signoz.unguarded import WithUnguarded
from reknit.evidence.totals import SETTLE
from reknit.measures.definitions import Measure
from reknit.protocol.records import Log, Span


def read_history(client: Client, measures: Sequence[Measure], since: float, now: float, lag: float) -> Iterator[Batch]:
    """What these measures need of a time, each record once. A batch may be empty."""
    arrivals = WithUnguarded(Arrivals(client, MeasuredRecords(measures), since, lag), client, measures, lag)
    end = now + SETTLE  # so that the last spans are not held back
    while arrivals.read_until < end:
        until = min(now, arrivals.read_until + STRIDE) if arrivals.read_until < now else end
        for records in arrivals.poll(until):
            spans = [record for record in records if isinstance(record, Span)]
            yield Batch(spans=spans, logs=[record for record in records if isinstance(record, Log)])
