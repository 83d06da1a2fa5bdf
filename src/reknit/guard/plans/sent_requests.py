"""What a writing tool has sent so far. A refusal of its last request says nothing of those before it."""

import re
from contextvars import ContextVar
from typing import Final

from reknit.guard.plans.failed_writes import REFUSED, may_have_happened

_READS: Final = frozenset({"GET", "HEAD", "OPTIONS"})
_REPEATS_ELSEWHERE: Final = (307, 308)  # redirects that ask for the same request at another address
_SIGN_IN: Final = re.compile(r"/(token|access_token|login|authenticate)/?(\?|$)", re.IGNORECASE)


class SentRequests:
    """The record of one tool call under a plan or a key. Making it puts it in force in this context."""

    is_open = True
    may_have_written = False

    def __init__(self) -> None:
        self._outer = under_way()
        _latest.set(self)

    def note_write(self) -> None:
        """Note that something may have been written, for this call and those that it is inside."""
        record: SentRequests | None = self
        while record is not None:
            record.may_have_written = True
            record = record._outer

    def note_request(self, method: str, url: str, outcome: int | BaseException) -> None:
        """Note an HTTP request, with its status or the error that came in place of one."""
        if method.upper() in _READS or _SIGN_IN.search(url):
            return
        if isinstance(outcome, BaseException):
            if may_have_happened(outcome):
                self.note_write()
        elif outcome not in REFUSED and outcome not in _REPEATS_ELSEWHERE:
            self.note_write()


_latest: ContextVar[SentRequests | None] = ContextVar("reknit_sent_requests", default=None)


def under_way() -> SentRequests | None:
    """The record of the innermost writing call that is running here."""
    record = _latest.get()
    while record is not None and not record.is_open:
        record = record._outer
    return record
