"""How much of its budgets a model call gets, beside the calls in flight."""

from collections.abc import Sequence
from math import inf
from typing import Final

from msgspec.structs import replace

from reknit.guard.limits.budgets import UNCAPPED_OUTPUT, AnswerSize, Limit, Need

_PARALLEL: Final = 10  # calls with no cap that always find room together
_LONE_SHARE: Final = 2 / 3  # the most that a call takes on a guess, so that others can still join it
_AMPLE: Final = 16_000  # tokens; where a share is more, and a cut answer can be asked for again, shares are smaller
_SMALL_SHARE: Final = 1 / 40
_DEARER: Final = 100  # about what a large model costs over a small one


def allowance(need: Need, limits: Sequence[Limit], now: float) -> Need | Limit:
    """What the call is to reserve, or the limit that has no room for it until other calls have settled."""
    answer = need.answer
    left = inf  # output tokens, under the tightest limit
    tightest = None
    share = inf
    contested = []  # the limits that have calls in flight, each with the output tokens that those leave free
    for limit in limits:
        in_flight = limit.tally.calls_in_flight()
        if in_flight and limit.shortfall(_with_doubt(need, limit), now, held=True):
            return limit
        if in_flight and need.price_is_guess and _awaits_price(need, limit, now):
            return limit
        if answer is None or limit.lease is not None:
            continue
        room = limit.answer_room(need, held=False)
        free = room
        if in_flight:
            free = limit.answer_room(_with_doubt(need, limit), held=True)
            contested.append((limit, free))
        if room < left:
            left = room
            tightest = limit
        if room < inf:
            share = min(share, _share(answer, room, free, in_flight))
    if answer is None:
        return need
    least = need.least_tokens - need.prompt_tokens
    awaited = min(answer.awaited, left)
    whole = int(max(min(max(share, awaited), answer.most), least))
    for limit, free in contested:
        if free < whole:
            return limit
    usd = None if need.prompt_usd is None else need.prompt_usd + whole * answer.usd_per_token
    exhausts = tightest if whole + 1 > left else None
    return replace(need, most_tokens=need.prompt_tokens + whole, most_usd=usd, exhausts=exhausts)


def _awaits_price(need: Need, limit: Limit, now: float) -> bool:
    """Whether a call is to wait for another's answer to name the model, as a dearer one might not fit."""
    if limit.lease is not None:
        return False
    same = [one for one in limit.tally.reservations or () if one.need.price_is_guess and one.need.model == need.model]
    at_risk = (need.most_usd or 0.0) * (len(same) + 1) * _DEARER
    return at_risk > limit.usd_left(held=False) and any(one.can_settle(now, None) for one in same)


def _with_doubt(need: Need, limit: Limit) -> Need:
    """The need with room for the errors in the estimates of the calls in flight, so that at most one passes a limit."""
    times = need.doubt * limit.tally.calls_in_flight()
    if not times or limit.lease is not None:
        return need
    tokens = int(times * need.prompt_tokens)
    need = replace(
        need,
        prompt_tokens=need.prompt_tokens + tokens,
        least_tokens=need.least_tokens + tokens,
        most_tokens=need.most_tokens + tokens,
    )
    if need.prompt_usd is None or need.least_usd is None or need.most_usd is None:
        return need
    usd = times * need.prompt_usd
    return replace(need, prompt_usd=need.prompt_usd + usd, least_usd=need.least_usd + usd, most_usd=need.most_usd + usd)


def _share(answer: AnswerSize, room: float, free: float, in_flight: int) -> float:
    """The output tokens that a call takes of one limit, which has `room` for it, of which `free` is not reserved."""
    share = room / _PARALLEL
    if answer.can_resend:
        share = min(share, max(room * _SMALL_SHARE, _AMPLE, 4 * answer.usual))
    if not in_flight:
        return max(share, min(room * _LONE_SHARE, answer.alone))
    if in_flight < _PARALLEL:
        return min(share, free / (_PARALLEL - in_flight))
    return min(share, max(free / _PARALLEL, UNCAPPED_OUTPUT, 2 * answer.usual))
