"""Errors that come with the status of a bad request, though no request would have done better."""

import re
from typing import Final

_BAD_REQUEST: Final = (400, 413, 422)
# The patterns are compiled at their first use, which most processes never come to.
_RATE_LIMIT: Final = r"(?i)rate[ _-]?limit|tokens per (minute|hour|day)|\b[TR]P[MD]\b|throttl"
_ACCOUNT: Final = (
    r"(?i)credit balance|insufficient[ _](quota|balance|credits?|funds)"
    r"|(exceeded|reached) your [\w ]{0,30}(quota|limits?)"
    r"|billing[ _](hard[ _]limit|not[ _]active|error)|spend(ing)?[ _]limit|api[ _]key (is )?(not valid|expired)"
    r"|(incorrect|invalid)[ _]api[ _]key|(organization|account)( has been | is |_)(disabled|restricted|suspended)"
)
# "`temperature` is deprecated for this model" is the caller's fault, so the model must be the subject.
_MODEL: Final = (
    r"(?i)model_(decommissioned|not_found|deprecated|retired|terminated|not_available)|(invalid|unknown)[ _]model\b"
    r"|not a valid model|\bmodel( version)?( \S+)? (has been |is |was |has |does )?"
    r"(decommissioned|deprecated|retired|not exist|not found|no longer (available|supported)|reached (the|its) end)"
)


def is_rate_limit(message: str) -> bool:
    """Whether an error says that too much was asked within some time."""
    return re.search(_RATE_LIMIT, message) is not None


def is_outage(message: str) -> bool:
    """Whether an error says that the model is gone, that the account cannot be used, or that a rate was passed."""
    return any(re.search(words, message) for words in (_RATE_LIMIT, _ACCOUNT, _MODEL))


def is_callers_fault(status: int | None, message: str) -> bool:
    """Whether an error says that the request was wrong."""
    return status in _BAD_REQUEST and not is_outage(message)
