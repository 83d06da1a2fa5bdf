"""The runs that are read for a rare target's sake. One span shows that a run has it; the others must be fetched."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from typing import Final

from reknit.evidence.samples import ON_EVERY_SPAN, Sample, Target
from reknit.protocol.records import Scope, Span
from reknit.protocol.sampling import depth

_MAX_OPEN: Final = 5000
_LONGEST: Final = 7200.0  # seconds for which a run's own span is looked for
_MAX_CLOSED: Final = 1000  # whose scores are still looked for


class TargetRuns:
    """Those runs, each with the spans of it that have been given out."""

    def __init__(self) -> None:
        self.open = OrderedDict[str, set[str]]()
        self.closed = OrderedDict[str, set[str]]()
        self._opened = deque[tuple[float, str]](maxlen=10 * _MAX_OPEN)
        self.unfetched: dict[str, float] = {}  # closed runs whose other spans are still to be read, with their starts

    def take(self, spans: Iterable[Span], samples: Mapping[Scope, Sample], now: float) -> list[Span]:
        """Note the runs of these spans that their services' shares leave out, and drop the spans that are repeats."""
        new = []
        for span in spans:
            run_id = span.run_id
            given = self.open.get(run_id) or self.closed.get(run_id)
            sample = samples.get(span.scope)
            if given is None and sample and depth(run_id) < sample.level():
                given = self.open.setdefault(run_id, set())
                self._opened.append((now, run_id))
            if given is None:
                new.append(span)
            elif span.span_id not in given:
                given.add(span.span_id)
                new.append(span)
                if span.closes_run and run_id in self.open:
                    self._close(span, sample)
        while self._opened and self._opened[0][0] < now - _LONGEST:
            self.open.pop(self._opened.popleft()[1], None)
        for runs, most in ((self.open, _MAX_OPEN), (self.closed, _MAX_CLOSED)):
            while len(runs) > most:
                runs.popitem(last=False)
        return new

    def _close(self, closing: Span, sample: Sample | None) -> None:
        run_id = closing.run_id
        self.closed[run_id] = self.open.pop(run_id)
        targets = (Target(key, closing.attributes.get(key, "")) for key in ON_EVERY_SPAN)
        came_whole = sample is not None and any(depth(run_id) >= sample.level(target) for target in targets)
        if not came_whole:
            self.unfetched[run_id] = closing.start
