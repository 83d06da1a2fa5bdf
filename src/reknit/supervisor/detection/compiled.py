"""A measure as functions of a record, made once for all the services that use it."""

from functools import lru_cache
from typing import Final

from reknit.evidence.attributes import label
from reknit.measures.definitions import Measure
from reknit.measures.predicates import NEVER, All, Test, checker, reader
from reknit.protocol import names
from reknit.supervisor.detection.baseline import size_series
from reknit.supervisor.detection.runs import Key


class CompiledMeasure:
    """A measure's predicates as functions. `size` is None unless there is something to learn of sizes."""

    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self._id = measure.id  # one copy, for the keys of all its streams
        self.event = checker(measure.event)
        self.bad = checker(measure.bad)
        self.always_bad = checker(measure.always_bad)
        self.stopped = checker(measure.stopped)
        self.cancelled = checker(measure.cancelled)
        self.hung = None if measure.hung == NEVER else checker(measure.hung)
        self.stream = lru_cache(maxsize=4096)(self._stream)
        self.target = reader(measure.target_key) if measure.target_key else lambda record: ""
        # Even under a configured threshold, only a target's usual time tells a hang from a user who left early.
        learns = measure.threshold is None or measure.cancelled != NEVER
        self.size = reader(measure.size.key) if measure.size and learns else None
        parts = measure.event.parts if isinstance(measure.event, All) else ()
        kinds = [part.value for part in parts if isinstance(part, Test) and (part.key, part.op) == (names.KIND, "=")]
        self.kind = kinds[0] if kinds else None

    def _stream(self, target: str, run_name: str) -> tuple[Key, str]:
        return Key(self._id, label(target)), size_series(self.measure, label(target), run_name)


compile_measure: Final = lru_cache(maxsize=1024)(CompiledMeasure)
