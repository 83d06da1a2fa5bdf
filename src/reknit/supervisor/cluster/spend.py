"""Store what an agent says that it has spent, and tell it what others have spent of the same budgets."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from hashlib import blake2b
from typing import Final

from reknit.protocol.leases import DayElsewhere, Pull, PullReply
from reknit.store.shared_spend import SharedSpendStore, SpenderTotals

_KINDS: Final = ("usd", "tokens", "steps", "seconds")
_LARGEST: Final = 1e15  # so that no sum overflows
_RESTATE_SECONDS: Final = 60.0  # totals that have not changed are stored this often, to show that the spender is there
_GONE_SECONDS: Final = 3 * _RESTATE_SECONDS


def exchange_spend(store: SharedSpendStore, pull: Pull, now: float) -> PullReply:
    """A reply that holds only what was spent elsewhere. The pull's own totals are stored before it is given."""
    sessions = {session: _digest(pull.service, pull.environment, "session", session) for session in pull.spent}
    reports = {budget: (_digest(pull.agent), pull.spent[session]) for session, budget in sessions.items()}
    day = None
    if pull.spent_today is not None:
        day = _digest(pull.service, pull.environment, "day", pull.spent_today.day)
        reports[day] = (_digest(pull.spent_today.spender), pull.spent_today.totals)

    others = store.read(reports)
    changes = {}
    for budget, (spender, reported) in reports.items():
        known = others[budget].pop(spender, None)
        totals = _highest(known.totals if known else {}, reported)
        if known is None or totals != known.totals or now > known.at + _RESTATE_SECONDS:
            changes[budget, spender] = SpenderTotals(now, totals)
    if changes:
        store.write(changes, now)

    elsewhere = {session: _sum(others[budget].values()) for session, budget in sessions.items()}
    reply = PullReply(revision="", spent_elsewhere=elsewhere)
    if day is None:
        return reply
    present = sum(one.at > now - _GONE_SECONDS for one in others[day].values())
    return replace(reply, today_elsewhere=DayElsewhere(totals=_sum(others[day].values()), spenders=present))


def _digest(*parts: str) -> str:
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def _highest(known: Mapping[str, float], reported: Mapping[str, float]) -> dict[str, float]:
    """Totals only grow, so a lower one is from a report that came late."""
    kinds = [kind for kind in _KINDS if kind in known or kind in reported]
    return {kind: min(max(known.get(kind, 0.0), reported.get(kind, 0.0)), _LARGEST) for kind in kinds}


def _sum(spenders: Iterable[SpenderTotals]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for spender in spenders:
        for kind, amount in spender.totals.items():
            sums[kind] += amount
    return dict(sums)
