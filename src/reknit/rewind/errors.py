"""How rewinding refuses."""

from collections.abc import Iterable

from reknit.config.mistakes import near_miss


class RewindError(Exception):
    """Nothing was written; the message says what to do."""


class NotFound(RewindError):
    """A name or an id that does not exist. The message lists those that do."""


class GraphChanged(RewindError):
    """The graph's nodes, edges or state keys are not those that the run had."""


class TimeLimit(RewindError):
    """The subprocess was ended."""


class Busy(RewindError):
    """The server is running as many forks and searches as it will."""


def unknown(what: str, name: str, listed_as: str, known: Iterable[str]) -> NotFound:
    known = list(dict.fromkeys(known))
    hint = f" Did you mean {meant!r}?" if (meant := near_miss(name, known)) else ""
    more = f" and {len(known) - 40} more" if len(known) > 40 else ""
    return NotFound(f"There is no {what} {name!r}.{hint} {listed_as}: {', '.join(known[:40]) or 'none'}{more}.")
