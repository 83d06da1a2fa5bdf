"""The supervisor's or the gateway's log, on standard error."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Final, Literal

from reknit.cli.common import plain

LogFormat = Literal["text", "json"]

_SECRET_VARIABLE: Final = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_SECRET_SHAPE: Final = re.compile(r"(?<=://)[^\s/@]+(?=@)|\brk_[a-z]+_[\w-]{20,}")  # a URL's user; a token of ours
_SHORTEST: Final = 10  # hiding a word such as "postgres" wherever it stands would only give it away


class LogFormatter(logging.Formatter):
    """The log's lines, as text or JSON, with secrets hidden."""

    def __init__(self, style: LogFormat, subject: str = "The supervisor") -> None:
        super().__init__()
        self._subject = subject
        self._json = style == "json"
        in_variables = [value.strip() for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
        self._secrets: list[Callable[[], Iterable[str]]] = [lambda: in_variables]

    def install(self) -> None:
        """Send the log, warnings and uncaught exceptions to standard error, all in this format."""
        handler = logging.StreamHandler()
        handler.setFormatter(self)
        logging.basicConfig(level=logging.WARNING, handlers=[handler])
        logging.captureWarnings(True)
        log = logging.getLogger("reknit")
        log.setLevel(logging.INFO)
        log.addHandler(handler)  # ahead of the one that copies this log to SigNoz
        log.propagate = False
        sys.excepthook = lambda _, error, __: log.critical("%s has failed", self._subject, exc_info=error)
        threading.excepthook = lambda failure: log.critical("A thread has failed", exc_info=failure.exc_value)

    def hide(self, secrets: Callable[[], Iterable[str]]) -> None:
        """Hide these secrets too. Nothing of ours logs one, but a library's error may quote it."""
        self._secrets.append(secrets)

    def format(self, record: logging.LogRecord) -> str:
        """A record as one entry of the log."""
        message = self._hidden(record.getMessage())
        record.msg = message
        record.args = None  # for later handlers too
        trace = self._hidden(self.formatException(record.exc_info)) if record.exc_info else None
        if not self._json:
            # Pages quote telemetry, which must not drive the terminal or forge a line.
            first = f"{self.formatTime(record)} {record.levelname} {plain(message)}"
            return "\n  ".join([first, *map(plain, trace.split("\n") if trace else ())])
        return json.dumps(
            {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "logger": record.name,
                "message": message,
                **getattr(record, "fields", {}),
                **({"exception": trace} if trace else {}),
            }
        )

    def _hidden(self, text: str) -> str:
        for secret in sorted((one for source in self._secrets for one in source()), key=len, reverse=True):
            if len(secret) >= _SHORTEST:
                text = text.replace(secret, "***")
        return _SECRET_SHAPE.sub("***", text)
