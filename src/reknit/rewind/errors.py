"""How rewinding refuses."""

from collections.abc import Iterable

from reknit.config.mistakes import near_miss


class RewindError(Exception):
    """A request that rewinding refused. Nothing was written; its one argument is a message that says what to do.

    Example:
        try:
            rewind.fork("thread-7", "coder", max_usd=-1)
        except RewindError as error:
            print(error)
    """


class NotFound(RewindError):
    """A name or an id that does not exist. Its message lists those that do.

    Example:
        try:
            rewind.timeline("no-such-thread")
        except NotFound as error:
            print(error)
    """


class GraphChanged(RewindError):
    """The graph's nodes, edges or state keys are not those that the run had. Its message names the differences.

    Example:
        try:
            rewind.timeline("last-years-thread")
        except GraphChanged as error:
            print(error)
    """


class TimeLimit(RewindError):
    """The subprocess was ended at its time limit."""


class Busy(RewindError):
    """The server is running as many forks and searches as it will."""


def not_found(what: str, name: str, listed_as: str, known: Iterable[str]) -> NotFound:
    """The error for a name that does not exist, with the nearest name and a list of those that do."""
    known = list(dict.fromkeys(known))
    meant = near_miss(name, known)
    hint = f" Did you mean {meant!r}?" if meant else ""
    more = f" and {len(known) - 40} more" if len(known) > 40 else ""
    return NotFound(f"There is no {what} {name!r}.{hint} {listed_as}: {', '.join(known[:40]) or 'none'}{more}.")
