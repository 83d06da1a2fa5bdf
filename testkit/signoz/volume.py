"""A very busy service in the SigNoz stand-in, watched by the real supervisor on a simulated clock.

The runs that the supervisor could come to read are simulated and stored. The rest are computed: a few stored runs,
each of which counts as many. The stand-in refuses to give those as rows.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from random import Random
from typing import Any
from unittest.mock import patch

from reknit.evidence.protocol import Batch
from reknit.evidence.signoz.client import Client
from reknit.evidence.signoz.sampled import ROWS_A_SECOND, SampledArrivals
from reknit.measures.definitions import Measure
from reknit.protocol import names
from reknit.protocol.leases import Start
from reknit.protocol.records import Span
from reknit.protocol.sampling import depth, id_in_session
from testkit.signoz.stand_in import VIEWER_KEY, StandIn, stand_in
from testkit.simulated.memory import MemorySource
from testkit.simulated.world import Behaviour, World

LAG = 10.0
_STANDING_FOR = 5  # runs a second, that stand for all those which are computed


def row_of(span: Span) -> dict[str, Any]:
    """A span as the stand-in stores it."""
    return {
        "resource": {names.SERVICE: span.service},
        "timestamp": round(span.start * 1e9),
        "trace_id": span.trace_id,
        "span_id": span.span_id,
        "parent_span_id": span.parent_id or "",
        "name": span.name,
        "duration_nano": round(span.duration * 1e9),
        "has_error": span.error,
        "status_message": "",
        "attributes": dict(span.attributes),
    }


class SteppedSigNoz(MemorySource):
    """The source and its feed, which polls the stand-in once at each read. Spans take `delay` seconds to show."""

    lag = LAG

    def __init__(self, signoz: StandIn, client: Client, budget: float, delay: float) -> None:
        super().__init__()
        self.signoz = signoz
        self.client = client
        self.copies: dict[str, int] = {}  # by run id
        self.now = 0.0
        self._budget = budget
        self._delay = delay
        self._on_the_way = deque[tuple[float, dict[str, Any]]]()

    def add(self, record: Span, now: float) -> None:
        """Send a span on its way."""
        copies = self.copies.get(record.run_id)
        self._on_the_way.append((now + self._delay, row_of(record) | ({"copies": copies} if copies else {})))

    def follow(self, since: float, measures: Sequence[Measure]) -> "SteppedSigNoz":
        """Itself, from this time on."""
        self.arrivals = SampledArrivals(self.client, measures, since, LAG, self._budget)
        return self

    def show_arrived(self, now: float) -> None:
        """Move the clock, and make the spans that are due queryable."""
        self.now = now
        rows = []
        while self._on_the_way and self._on_the_way[0][0] <= now:
            rows.append(self._on_the_way.popleft()[1])
        self.signoz.add_rows("traces", rows)

    def read(self) -> Batch:
        """One poll."""
        spans = [span for records in self.arrivals.poll(self.now) for span in records]
        return Batch(spans=spans, samples=self.arrivals.sampler.samples)

    def attend(self, streams: Any) -> None:
        """Favour these streams."""
        self.arrivals.sampler.attended = streams

    def close(self) -> None:
        """It holds nothing."""


class BusyWorld(World):
    """A world whose ids are random, and whose guard reports the starts that a real one would.

    Of `runs_a_second`, only those at `stored_level` and deeper are simulated, and the `rare_rate` a second for which
    `is_rare` is set. A behaviour has those, and no others, call the rare tool.
    """

    def __init__(
        self, behaviour: Behaviour, config: Mapping[str, Any] | None, source: MemorySource, *, seed: int, **more: Any
    ) -> None:
        super().__init__(behaviour, config, seed=seed, **more)
        self.runs_a_second = self.rate
        self.stored_level = 0
        self.rare_rate = 0.0
        self.is_rare = False
        self.starts_reported = 0
        self.leader_seconds = 0.0  # of processor time
        self.step = 1.0
        self._bits = Random(f"ids {seed}")
        self.source = source
        self.restart()

    def set_traffic(self, runs_a_second: float, stored_level: int = 0, rare_rate: float = 0.0) -> None:
        """Change the traffic from now on."""
        self.runs_a_second = runs_a_second
        self.stored_level = stored_level
        self.rare_rate = rare_rate
        self.rate = runs_a_second / 2**stored_level + rare_rate + _STANDING_FOR * bool(stored_level)

    def new_run_id(self, session: str | None) -> str:
        """Draws what kind of run it is, too."""
        draw = self._bits.uniform(0, self.rate)
        self.is_rare = draw < self.rare_rate
        is_computed = bool(self.stored_level) and draw > self.rate - _STANDING_FOR
        bits = self._bits.getrandbits(64)
        if is_computed:
            run_id = f"{bits | 1:016x}"
            self.source.copies[run_id] = round(self.runs_a_second * (1 - 2**-self.stored_level) / _STANDING_FOR)
            return run_id
        if session:
            return f"{id_in_session(bits, session):016x}"
        return f"{bits if self.is_rare else bits >> self.stored_level << self.stored_level:016x}"

    def run_unwatched(self, seconds: float) -> None:
        """Play with no supervisor, and then start one."""
        with patch.object(self.supervisor, "tick"):
            self.run(seconds)
        self.restart()

    def tick(self) -> None:
        """One turn, timed without the stand-in's work."""
        signoz = getattr(self.source, "signoz", None)
        if signoz:
            self.source.show_arrived(self.now)
        began = time.process_time() - (signoz.processor_seconds if signoz else 0)
        super().tick()
        self.leader_seconds += time.process_time() - (signoz.processor_seconds if signoz else 0) - began

    def emit(self, run_id: str, ending: Any, common: dict[str, Any]) -> None:
        """Also keeps of the run's start what a guard would report."""
        if self._starts and self._starts[-1].run_id == run_id:
            start = self._starts.pop()
            tools = {call.target or "search" for call in ending.tools}
            leases = [self.leases[lease_id][0] for lease_id in start.holdouts]
            at_start = [one for one in leases if depth(run_id) >= one.sample_level]
            at_target = [one for one in leases if one.reports_at_target(run_id) and one.target in tools]
            for some, late in ((at_start, False), (at_target, True)):
                if some:
                    self._starts.append(replace(Start.under(some, run_id, start.name, start.session), at_target=late))
                    self.starts_reported += 1
        super().emit(run_id, ending, common)


@contextmanager
def through_signoz(budget: float = ROWS_A_SECOND, delay: float = 0.0) -> Iterator[SteppedSigNoz]:
    """A stand-in, and the source that reads it."""
    with stand_in() as signoz, closing(Client(signoz.url, VIEWER_KEY, 300)) as client:
        yield SteppedSigNoz(signoz, client, budget, delay)
