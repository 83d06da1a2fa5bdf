"""The calls that failover sent to a backup, and what an incident says of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from reknit.common.figures import counted, dollars, number, percent
from reknit.evidence.attributes import label
from reknit.protocol import names
from reknit.protocol.records import Span

_CARRYING: Final = 0.9  # of the calls, answered


@dataclass(frozen=True, slots=True)
class BackupCall:
    """One call that went to a backup. A cost is None if it is unknown."""

    model: str  # the one that the agent asked for
    backup: str
    answered: bool
    usd: float | None
    usual_usd: float | None

    @classmethod
    def of(cls, span: Span) -> "BackupCall":
        """The call that a span with `names.FAILOVER` records."""
        get = span.attributes.get
        model = label(get(names.MODEL, ""))
        backup = label(get(names.BACKUP, "a backup"))
        return cls(model, backup, not span.error, _cost(get(names.COST)), _cost(get(names.USUAL_COST)))


def describe_failover(calls: Iterable[BackupCall], model: str) -> str | None:
    """Whether failover is carrying a model's calls, and at what cost; None if none went to a backup."""
    sent = [call for call in calls if call.model == model]
    if not sent:
        return None
    answered = [call for call in sent if call.answered]
    backups = " and ".join(sorted({call.backup for call in sent})[:3])
    figures = f"{backups} answered {number(len(answered))} of the {counted(len(sent), 'call')} sent there"
    if len(answered) < _CARRYING * len(sent):
        return f"Failover is not carrying the service: {figures}."
    return f"Failover is carrying the service: {figures}, {_price(answered)}."


def _price(calls: list[BackupCall]) -> str:
    if any(call.usd is None for call in calls):
        return "at an unknown cost, as its price is not known"
    usd = sum(call.usd or 0.0 for call in calls)
    cost = f"for {dollars(usd)}, or {dollars(1000 * usd / len(calls))} a thousand"
    usual = sum(call.usual_usd or 0.0 for call in calls)
    if not usual or any(call.usual_usd is None for call in calls):
        return cost
    change = usd / usual - 1
    if abs(change) < 0.005:
        return f"{cost}, the same as usual"
    return f"{cost}, {percent(abs(change))} {'more' if change > 0 else 'less'} than usual"


def _cost(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < 1e9 else None
