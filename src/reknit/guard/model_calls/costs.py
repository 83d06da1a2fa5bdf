"""What a model call may cost before it is sent, and what it did cost."""

from math import ceil
from typing import Final

from reknit.formats import Usage
from reknit.guard.limits.budgets import UNCAPPED_OUTPUT, Need
from reknit.guard.model_calls.request import OutgoingRequest

_MARGIN: Final = 4 / 3  # on a prompt's estimate, when reserving for it
_DENSEST: Final = 4.0  # a token for every character
_SMALLEST_SAMPLE: Final = 200  # tokens; a shorter prompt says little about density
_MOST_MODELS: Final = 1000


def need_of(request: OutgoingRequest) -> Need:
    """The least and the most that a request can take from a budget."""
    body = request.wire.body
    if request.format.held_by_provider(body):
        request.guard.warn("a budget cannot reserve for history that the provider holds; it is charged afterwards")
    prompt = ceil(request.prompt_tokens() * max(_MARGIN, request.density()))
    cap = request.format.output_cap(body)
    output = cap or UNCAPPED_OUTPUT
    price = request.price(request.model)
    least_usd = price.of_uncached(prompt, 1) if price else None
    most_usd = price.of_uncached(prompt, output) if price else None
    return Need(request.model, prompt + 1, prompt + output, least_usd, most_usd, cap is not None)


def estimated_usage(request: OutgoingRequest, output: int) -> Usage:
    """The usage of a call whose provider gave no count."""
    try:
        return Usage(request.prompt_tokens(), output, estimated=True)
    except Exception as error:
        request.guard.fault("estimating a prompt", error)
        return Usage(0, output, estimated=True)


def usage_for_budget(request: OutgoingRequest, usage: Usage) -> Usage:
    """What a budget is charged. Where no count will ever come, it holds only if that is all that the call reserved."""
    body = request.wire.body
    blank = not (usage.input or usage.output)  # as servers that count nothing report
    deferred = usage.estimated and request.format.answers_later(body)
    if not (blank or deferred):
        return usage
    request.guard.warn(
        f"{request.model} gave no count of its tokens, so a budget is charged all that the call reserved"
    )
    return estimated_usage(request, request.format.output_cap(body) or UNCAPPED_OUTPUT)


def cost_of(request: OutgoingRequest, usage: Usage, answered_by: object) -> float | None:
    """A call's cost in dollars; None, with a warning, if neither the model asked nor the one that answered has one."""
    try:
        price = request.price(request.model)
        if price is None and isinstance(answered_by, str):
            price = request.price(answered_by)
        if price is not None:
            return price.of(usage)
        request.guard.warn(
            f"the price of {request.model} is unknown, so its cost is not measured; see init(prices=...)"
        )
    except Exception as error:
        request.guard.fault("pricing a call", error)
    return None


def learn_density(request: OutgoingRequest, usage: Usage) -> None:
    """Correct later estimates by the provider's count. Tables and code take far more tokens than prose."""
    if usage.estimated or usage.input < _SMALLEST_SAMPLE:
        return
    body = request.wire.body
    estimate = estimated_usage(request, 0).input
    if estimate < _SMALLEST_SAMPLE or request.format.held_by_provider(body) or request.format.hosted_tools(body):
        return
    known = request.guard.density
    if request.model not in known and len(known) >= _MOST_MODELS:
        return
    seen = min(usage.input / estimate, _DENSEST)
    before = known.get(request.model, 1.0)
    # It moves in steps, and reluctantly downwards, since each move shifts a trim's cut and so empties the cache.
    if seen > before or seen <= before - 0.5:
        known[request.model] = max(ceil(4 * seen) / 4, 1.0)
