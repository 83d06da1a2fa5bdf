"""The built-in failure modes: a file for each.

To add one, write a file here that sets `MODE` to a `FailureMode`. Nothing else names it.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import Final

from reknit.measures.failure_mode import FailureMode


def _find_modes() -> dict[str, FailureMode]:
    modes: list[FailureMode] = [import_module(f"{__name__}.{module.name}").MODE for module in iter_modules(__path__)]
    modes.sort(key=lambda mode: mode.position)
    return {mode.name: mode for mode in modes}


MODES: Final = _find_modes()  # by name, with causes before their symptoms
FAILURES: Final = tuple(MODES)
# The measures that are shares of events.
BUILT_IN: Final = tuple(measure for mode in MODES.values() for measure in mode.measures if not measure.is_absence)


def is_absence(failure: str) -> bool:
    """Whether the mode of this name is an absence of events, and so has no share. A user's own mode never is."""
    return failure in MODES and MODES[failure].measures[0].is_absence


def is_waste(failure: str) -> bool:
    """Whether more workers would only spend more under the mode of this name."""
    return failure in MODES and MODES[failure].measures[0].is_waste
