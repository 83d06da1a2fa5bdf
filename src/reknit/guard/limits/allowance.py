"""How much of its budgets a model call gets, beside the calls in flight."""

from collections.abc import Sequence
from math import inf
from typing import Final

from reknit.guard.limits.budgets import UNCAPPED_OUTPUT, Limit, Need

_PARALLEL: Final = 10  # calls with no cap that always find room together
_LONE_SHARE: Final = 2 / 3  # the most that a call takes on a guess, so that others can still join it
_AMPLE: Final = 16_000  # tokens; where a share is more, and a cut answer can be asked for again, shares are smaller
_SMALL_SHARE: Final = 1 / 40


def allowance(need: Need, limits: Sequence[Limit], now: float) -> Need | Limit:
    """What the call is to reserve, or the limit that has no room for it until other calls have settled."""
    for limit in limits:
        if limit.tally.calls_in_flight() and limit.shortfall(_with_doubt(need, limit), now, held=True):
            return limit
    answer = need.answer
    if answer is None:
        return need
    rooms = [(limit.answer_room(need, held=False), limit) for limit in limits if limit.lease is None]
    left, tightest = min(rooms, key=lambda pair: pair[0])
    least = need.least_tokens - need.prompt_tokens
    awaited = max(min(answer.awaited, left, answer.most), least)
    tokens: float = max(answer.most, least)
    for room, limit in rooms:
        if room == inf:
            continue
        free = limit.answer_room(_with_doubt(need, limit), held=True)
        tokens = min(tokens, max(_share(need, room, free, limit.tally.calls_in_flight()), awaited))
    whole = int(tokens)
    for _, limit in rooms:
        if limit.tally.calls_in_flight() and limit.answer_room(_with_doubt(need, limit), held=True) < whole:
            return limit
    usd = None if need.prompt_usd is None else need.prompt_usd + whole * answer.usd_per_token
    exhausts = tightest if whole + 1 > left else None
    return need._replace(most_tokens=need.prompt_tokens + whole, most_usd=usd, exhausts=exhausts)


def _with_doubt(need: Need, limit: Limit) -> Need:
    """The need with room for the errors in the estimates of the calls in flight, so that at most one passes a limit."""
    times = need.doubt * limit.tally.calls_in_flight()
    if not times or limit.lease is not None:
        return need
    tokens = int(times * need.prompt_tokens)
    need = need._replace(
        prompt_tokens=need.prompt_tokens + tokens,
        least_tokens=need.least_tokens + tokens,
        most_tokens=need.most_tokens + tokens,
    )
    if need.prompt_usd is None or need.least_usd is None or need.most_usd is None:
        return need
    usd = times * need.prompt_usd
    return need._replace(prompt_usd=need.prompt_usd + usd, least_usd=need.least_usd + usd, most_usd=need.most_usd + usd)


def _share(need: Need, room: float, free: float, in_flight: int) -> float:
    """The output tokens that a call takes of one limit, which has `room` for it, of which `free` is not reserved."""
    answer = need.answer
    assert answer is not None
    share = room / _PARALLEL
    if answer.can_resend:
        share = min(share, max(room * _SMALL_SHARE, _AMPLE, 4 * answer.usual))
    if not in_flight:
        return max(share, min(room * _LONE_SHARE, answer.alone))
    if in_flight < _PARALLEL:
        return min(share, free / (_PARALLEL - in_flight))
    return min(share, max(free / _PARALLEL, UNCAPPED_OUTPUT, 2 * answer.usual))
