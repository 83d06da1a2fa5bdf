"""The evidence source is down: one page says so, and one message takes it back."""

import secrets
from typing import Final

from reknit.store.ledger import Ledger
from reknit.supervisor.herald import Herald

_KEY: Final = "outage"
_PAGE_AFTER: Final = 30.0
_RESOLVE_AFTER: Final = 30.0  # so that a source which comes and goes is one outage
_TITLE: Final = "Reknit cannot read its evidence"


class Outage:
    def __init__(self, herald: Herald, ledger: Ledger) -> None:
        self._herald = herald
        self.error: str | None = None
        self._noted_at: float | None = None
        self._failed_at = self._blind = 0.0  # the last error's time; the seconds of errors in this outage
        self._paged = ledger.recall(_KEY, str).get("")

    def note(self, error: str | None, now: float) -> None:
        if error or self._noted_at is None:
            self._failed_at = now
        if error:
            self._blind += now - (self._noted_at or now)
        elif now >= self._failed_at + _RESOLVE_AFTER:
            self._blind = 0.0
        self.error, self._noted_at = error, now
        if error and not self._paged and self._blind >= _PAGE_AFTER:
            self._paged = self._herald.changes.memory[_KEY] = f"outage-{secrets.token_hex(4)}"
            text = f"{error}\nNothing is being detected or verified. Agents are untouched, and leases will run out."
            self._herald.tell("page", about=self._paged, key="page", title=_TITLE, text=text, severity="critical")
        elif not error and self._paged and now >= self._failed_at + _RESOLVE_AFTER:
            text = "The evidence source is answering again."
            self._herald.tell("resolve", about=self._paged, key="resolve", title=_TITLE, text=text, severity="info")
            self._paged = self._herald.changes.memory[_KEY] = None
