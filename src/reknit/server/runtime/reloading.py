"""Reads the configuration and the certificate again, while the supervisor runs."""

import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from sqlalchemy.exc import SQLAlchemyError

from reknit.config.console import Console
from reknit.config.load import ConfigError
from reknit.config.model import Config
from reknit.evidence.signoz.filters import Unaskable
from reknit.evidence.signoz.queries import counts
from reknit.replies import Reloaded
from reknit.server.runtime.tls import Certificate, TlsError
from reknit.server.services import Services
from reknit.store.incidents import Action
from reknit.store.state import StateChanges
from reknit.supervisor.errors import NoLeader
from reknit.supervisor.inventory.unknown_names import stored_unknown_names

_ASKED: Final = "reload"  # a key of the state store, which changes when every replica is to reload

_log = logging.getLogger("reknit.server")


class ReloadRefused(Exception):
    """Nothing has changed. One line for each mistake."""


class Reloader:
    """Puts a changed configuration and certificate in force."""

    def __init__(
        self,
        services: Services,
        read: Callable[[], Config],
        certificate: Certificate | None,
        set_console: Callable[[Console], None],
    ) -> None:
        self.refusal: str | None = None  # of the latest try
        self._services = services
        self._read = read
        self._certificate = certificate
        self._set_console = set_console
        self._warnings: list[str] = []
        self._unknown_names: list[str] = []
        self._lock = threading.RLock()
        self._asked = self._last_asked()

    def reload(self, by: str, *, everywhere: bool = False) -> Reloaded:
        """All or nothing. Raises `ReloadRefused`, or the store's error if the other replicas cannot be told."""
        services = self._services
        with self._lock:
            old = services.supervisor.config
            try:
                new, need_restart = _applicable(old, self._read())
                for measure in new.all_measures() if new.signoz else ():
                    counts(measure)
                if self._certificate:
                    self._certificate.check()
                if everywhere and services.database.shared:
                    asked = (secrets.token_hex(8), by)
                    services.state_store.commit(StateChanges(memory={_ASKED: asked}))
                    self._asked = asked
                if self._certificate:
                    self._certificate.load()
            except (ConfigError, Unaskable, TlsError) as error:
                self.refusal = str(error)
                self._warn([f"A reload was refused, so the earlier configuration is in force: {error}"])
                raise ReloadRefused(self.refusal) from None
            self.refusal = None
            changed = [key for key in Config.model_fields if _differs(old, new, key)]
            account = f"changed {', '.join(changed) or 'nothing'}"
            if changed:
                self._set_console(new.console)
                with suppress(SQLAlchemyError, NoLeader):  # it is in force; the loop reports the store, and tries again
                    services.supervisor.reconfigure(new)
                    action = Action(at=services.supervisor.clock(), by=by, action="reload", detail=account)
                    services.state_store.commit(StateChanges(actions=[action]))
            _log.info("A reload by %s %s", by, account)
            self._warn([f"The change to {key} is not in force until a restart." for key in need_restart])
        return Reloaded(
            changed=changed,
            need_restart=need_restart,
            certificate=self._certificate is not None,
            replicas=services.database.shared,
            warnings=tuple(self.check_names()),
        )

    def check_names(self) -> list[str]:
        """The warnings of configured names that were never shown. Those that are new are logged."""
        with self._lock:
            warnings = stored_unknown_names(self._services.supervisor.config, self._services.state_store)
            for warning in warnings:
                if warning not in self._unknown_names:
                    _log.warning("%s", warning)
            self._unknown_names = warnings
        return warnings

    def follow_others(self) -> None:
        """Reload, if another replica was asked to since the last look."""
        with self._lock:
            asked = self._last_asked()
            if asked and asked != self._asked:
                self._asked = asked
                self.reload(asked[1])

    def _warn(self, warnings: list[str]) -> None:
        """In the log, and in `reknit status` until the next reload."""
        for warning in self._warnings:
            self._services.warnings.remove(warning)
        for warning in warnings:
            self._services.warnings.append(warning)
            _log.warning("%s", warning)
        self._warnings = warnings

    def _last_asked(self) -> tuple[str, str] | None:
        return self._services.state_store.remembered(_ASKED, tuple[str, str])


def _applicable(old: Config, new: Config) -> tuple[Config, list[str]]:
    """The new configuration with the old values of the keys that only a start reads, and which of those differ."""
    need_restart = []
    if new.signoz != old.signoz:
        need_restart.append("signoz")
        new = new.model_copy(update={"signoz": old.signoz})
    if new.console.enabled != old.console.enabled:
        need_restart.append("console.enabled")
        new = new.model_copy(update={"console": new.console.model_copy(update={"enabled": old.console.enabled})})
    return new, need_restart


def _differs(old: Config, new: Config, key: str) -> bool:
    if key == "services":  # what a service leaves out it inherits, so writing out a default is a change
        return len({config.model_dump_json(include={key}, exclude_unset=True) for config in (old, new)}) > 1
    return bool(getattr(old, key) != getattr(new, key))
