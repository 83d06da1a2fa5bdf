"""The record that every built-in failure mode fills in, and the conditions that several of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final

from reknit.cures import Option
from reknit.measures.definitions import Measure
from reknit.measures.predicates import ERROR, Not, Test
from reknit.protocol import names

Settings = Mapping[str, Any]  # a mode's keys in the configuration; None where one is not given

FAILED: Final = Test(ERROR, "=", True)
BLAMED: Final = Not(Test(names.BLAMELESS, "exists"))  # it did not end in a way that is nobody's failure
REFUSED: Final = Test(names.SHORT_CIRCUIT, "=", names.REFUSED)
CUT_SHORT: Final = Test(names.RUN_STOPPED, "exists")


def _unchanged(measure: Measure, settings: Settings) -> Measure:
    return measure


@dataclass(frozen=True, slots=True, kw_only=True)
class FailureMode:
    """A built-in failure mode.

    Attributes:
        position: Where it comes among the modes. A cause must come before the symptoms that it can produce.
        measures: One for each kind of target, all with the mode's name and traits.
        options: The keys that it takes in the configuration, besides `enabled`, `limit` and `cures`.
        adjust: Applies any option other than a size's threshold. Giving None leaves the measure out.
    """

    position: int
    measures: tuple[Measure, ...]
    options: tuple[Option, ...] = ()
    adjust: Callable[[Measure, Settings], Measure | None] = _unchanged

    @property
    def name(self) -> str:
        """Its key under `failures` in the configuration."""
        return self.measures[0].failure

    def configured(self, settings: Settings) -> list[Measure]:
        """Its measures, with the limit and the options that a configuration gives."""
        measures = []
        for measure in self.measures:
            threshold = settings[measure.size.setting] if measure.size else None
            limited = replace(measure, limit=settings["limit"] or measure.limit, threshold=threshold)
            if adjusted := self.adjust(limited, settings):
                measures.append(adjusted)
        return measures
