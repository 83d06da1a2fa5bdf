"""What a model call may cost before it is sent, and what it did cost."""

from math import ceil, inf
from typing import Final

from reknit.formats import Usage
from reknit.formats.prices import Price
from reknit.guard.limits.budgets import UNCAPPED_OUTPUT, AnswerSize, Need
from reknit.guard.model_calls.memory import ModelFacts
from reknit.guard.model_calls.request import OutgoingRequest
from reknit.guard.runs import RunState

PROMPT_MARGIN: Final = 4 / 3  # on a prompt's estimate, when reserving for it
_DENSEST: Final = 4.0  # a token for every character
_SMALLEST_SAMPLE: Final = 200  # tokens; a shorter prompt says little about density
_MOST_MODELS: Final = 1000
_LEAST_CAP: Final = 16  # tokens; some APIs refuse less
_LONGEST_ANSWER: Final = 128_000  # tokens; few models write more, so a call with room for this many is not capped


def need_of(request: OutgoingRequest, run: RunState, *, bounded: bool) -> Need:
    """The least and the most that a request can take from a budget. If `bounded`, the most must be a true bound."""
    format = request.format
    body = request.wire.body
    facts = request.facts()
    margin = max(PROMPT_MARGIN, request.density())
    prompt = ceil(request.prompt_tokens() * margin)
    if format.held_by_provider(body):
        prompt += (run.largest_prompt or 0) + run.tally.longest_answer  # the history, as far as this run has seen it
    price = request.price(request.model, facts.answered_by, format.billing_tier(body) or facts.tier)
    input_rate, output_rate = _rates(request, price, prompt, margin) if price else (0.0, 0.0)

    cap = format.output_cap(body) if format.writes_text else 1
    answer = None
    if cap is None and bounded:
        answer = _answer_size(request, run, facts, output_rate)
        if request.usable_cap_name() is None:
            cap = answer.most
            answer = None
    least = 1 if answer is None else min(max(_LEAST_CAP, request.attempt.least_output), answer.most)
    most = cap or UNCAPPED_OUTPUT
    overruns = bounded and facts.overrun > (cap or 0)
    if overruns:  # no cap bounds it, so it needs room for an answer like those that it has given
        least = max(least, cap or 0, min(facts.overrun, run.tally.longest_answer))
        most = max(most, facts.overrun)
    usd = prompt * input_rate + (_least_fees(request, price) if price else 0.0)
    return Need(
        model=request.model,
        prompt_tokens=prompt,
        prompt_usd=usd if price else None,
        least_tokens=prompt + least,
        most_tokens=prompt + most,
        least_usd=usd + least * output_rate if price else None,
        most_usd=usd + most * output_rate if price else None,
        capped=cap is not None and not overruns,
        answer=answer,
        doubt=_DENSEST / PROMPT_MARGIN - 1 if bounded and not facts.has_counted else 0.0,
        overruns=overruns,
        price_is_guess=bounded and _may_be_another_model(request, facts),
    )


def _rates(request: OutgoingRequest, price: Price, prompt: int, margin: float) -> tuple[float, float]:
    """Most models have no price for sound or pictures, and their requests are not searched for any."""
    format = request.format
    body = request.wire.body
    audio = ceil(format.audio_tokens(body) * margin) if price.input_audio else 0
    media = format.answer_media(body) if price.output_audio or price.output_image else ()
    return price.rates(prompt, format.cache_life(body), audio, media)


def _least_fees(request: OutgoingRequest, price: Price) -> float:
    """What a call costs beside its tokens, if it uses each of its hosted searches once."""
    fees = price.request
    for kind in request.hosted_tools:
        if "search" in kind.lower():
            fees += price.file_search if kind.startswith("file") else price.search
    return fees


def _may_be_another_model(request: OutgoingRequest, facts: ModelFacts) -> bool:
    """Whether it goes to a deployment, whose owner chose its name, that has yet to say which model it is."""
    if facts.answered_by is not None or facts.has_counted or not facts.gives_usage:
        return False
    is_deployment = request.endpoint.provider.startswith("azure") or "/deployments/" in request.wire.path
    return is_deployment and request.model not in request.guard.settings.prices


def _answer_size(request: OutgoingRequest, run: RunState, facts: ModelFacts, usd_per_token: float) -> AnswerSize:
    attempt = request.attempt
    usual = facts.longest_answers.get(run.name, 0)
    can_resend = request.can_resend()
    window = request.window(request.model) or _LONGEST_ANSWER
    longest = attempt.most_output or facts.most_output or min(window, _LONGEST_ANSWER)
    most = longest * request.format.answer_count(request.wire.body)
    awaited: float = 2 * (run.tally.longest_answer if can_resend else max(usual, run.tally.longest_answer))
    awaited = max(awaited, facts.overrun)
    if attempt.least_output:
        awaited = inf
    elif attempt.most_output:
        awaited = most
    # A call is charged all that it takes if no count comes, so it then takes no more than it is likely to need.
    alone = max(UNCAPPED_OUTPUT, 4 * usual) if can_resend or not facts.gives_usage else inf
    return AnswerSize(usd_per_token, usual, awaited, alone, most, can_resend)


def estimated_usage(request: OutgoingRequest, output: int) -> Usage:
    """The usage of a call whose provider gave no count."""
    try:
        return Usage(request.prompt_tokens(), output, estimated=True)
    except Exception as error:
        request.guard.fault("estimating a prompt", error)
        return Usage(0, output, estimated=True)


def cost_of(request: OutgoingRequest, usage: Usage, answered_by: str | None) -> float | None:
    """A call's cost in dollars; None, with a warning, if neither the model that answered nor the one asked has one."""
    try:
        tier = usage.tier or request.format.billing_tier(request.wire.body)
        price = request.price(request.model, answered_by, tier)
        if price is not None and not usage.parts:
            return price.of(usage)
        if price is not None:
            prices = [request.price(part.model, None, None) if part.model else None for part in usage.parts]
            return sum((own or price).of(part.usage) for own, part in zip(prices, usage.parts, strict=True))
        request.guard.warn(
            f"the price of {request.model} is unknown, so its cost is not measured; see init(prices=...)"
        )
    except Exception as error:
        request.guard.fault("pricing a call", error)
    return None


def learn_model(request: OutgoingRequest, run: RunState, usage: Usage, answered_by: str | None) -> None:
    """Correct later reservations and caps by what a call was billed as."""
    facts = request.facts()
    facts.has_counted |= not usage.estimated
    facts.answered_by = answered_by or facts.answered_by
    if usage.tier is not None and request.format.billing_tier(request.wire.body) is None:
        facts.tier = usage.tier
    passed_cap = _has_passed_cap(request, usage)
    if passed_cap:
        request.guard.warn(f"{request.model} wrote more than its cap, so a budget can be passed by one of its answers")
    output = max(usage.output, request.cap or 0) if request.was_cut else usage.output
    facts.note_answer(run.name, output, passed_cap=passed_cap)
    run.tally.longest_answer = max(run.tally.longest_answer, output)


def _has_passed_cap(request: OutgoingRequest, usage: Usage) -> bool:
    body = request.wire.body
    cap = request.format.output_cap(body)
    if cap is None or usage.estimated or usage.parts:
        return False
    return usage.output > cap + _LEAST_CAP and not request.hosted_tools  # some count a few tokens more


def learn_density(request: OutgoingRequest, usage: Usage) -> None:
    """Correct later estimates by the provider's count. Tables and code take far more tokens than prose."""
    if usage.estimated or usage.parts or usage.input < _SMALLEST_SAMPLE:
        return
    estimate = estimated_usage(request, 0).input
    if estimate < _SMALLEST_SAMPLE:
        return
    known = request.guard.density
    if request.model not in known and len(known) >= _MOST_MODELS:
        return
    seen = min(usage.input / estimate, _DENSEST)
    before = known.get(request.model, 1.0)
    # It moves in steps, and reluctantly downwards, since each move shifts a trim's cut and so empties the cache.
    if before - 0.5 < seen <= before:
        return
    body = request.wire.body
    if not (request.format.held_by_provider(body) or request.hosted_tools):
        known[request.model] = max(ceil(4 * seen) / 4, 1.0)
