"""Whether a request is to be sent again after a call has ended, and how."""

from typing import Final

from reknit.formats.trimming import trim
from reknit.guard.model_calls.attempt import Attempt
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.refusals import longest_answer_named
from reknit.protocol import names

_WORTH_RESENDING: Final = 1.25  # times the cap that cut the answer


def next_attempt(call: ModelCall) -> Attempt | None:
    """How to send the request again; None if this call's outcome stands."""
    request = call.request
    attempt = request.attempt
    if call.cut is not None:
        if request.cap is None or call.frame.refusal() is not None or not request.can_resend():
            return None
        return attempt._replace(least_output=int(request.cap * _WORTH_RESENDING) + 1)
    if call.guards_fault is not None:
        return _without_guards_fault(call)
    if call.cures_refused:
        return attempt._replace(cured=False)
    if call.overflow is not None:
        return _trimmed(call, call.overflow)
    if request.asks_for_usage and call.span.attributes.get(names.BLAMELESS) == "bad_request":
        return attempt._replace(asks_for_usage=False)  # some servers do not say which setting they refuse
    return None


def _without_guards_fault(call: ModelCall) -> Attempt:
    request = call.request
    attempt = request.attempt
    facts = request.facts()
    if call.guards_fault == "thoughts":
        request.guard.models.note_invalid_thoughts(request.format.refused_thoughts(request.wire.body, call.refusal))
    elif call.guards_fault == "usage option":
        facts.takes_usage_option = False
    elif call.guards_fault == "cap name":
        facts.refused_caps |= {request.cap_name}
    else:
        # The model cannot write that much, so the cap is a bound without being sent.
        cap = (request.cap or 0) // request.format.answer_count(request.wire.body)
        if request.format.is_overflow(None, call.refusal):  # not beside this prompt, that is
            return attempt._replace(most_output=cap)
        facts.most_output = longest_answer_named(call.refusal, cap)
        return attempt._replace(most_output=facts.most_output or cap)
    return attempt


def _trimmed(call: ModelCall, overflow: str) -> Attempt | None:
    """A prompt is trimmed once, if the code has asked for that and it can be made smaller."""
    request = call.request
    guard = call.guard
    if request.attempt.trim_to is not None or not (guard.acts and guard.settings.trim_on_overflow):
        return None
    if call.span.error is None and not request.can_resend():
        return None
    body = request.wire.body
    estimate = request.prompt_tokens()
    size = int(estimate * request.format.share_that_fits(overflow, estimate))
    if trim(request.format, body, size) is body:
        return None
    return request.attempt._replace(trim_to=size, most_output=None)
