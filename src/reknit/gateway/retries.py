"""How long a run waits for its client to send a failed request again."""

from typing import Final

UNCOUNTED_SECONDS: Final = 5.0  # for a client that does not count its retries
_FIRST_SECONDS: Final = 0.5  # the clients that count wait up to this, and twice as long each time
_LONGEST_BACKOFF_SECONDS: Final = 8.0
_LONGEST_ASKED_SECONDS: Final = 60.0  # they ignore a longer Retry-After
_MARGIN_SECONDS: Final = 0.25


class RetryWaits:
    """Learns after how many retries one service's clients give up, since waiting for more would delay a cure."""

    def __init__(self) -> None:
        self._most_seen = 0
        self._has_given_up = False  # after that many

    def seen(self, retries: int | None) -> None:
        """Note the count in a request."""
        if retries is not None and retries > self._most_seen:
            self._most_seen = retries
            self._has_given_up = False

    def gave_up(self, retries: int | None) -> None:
        """Note that no retry followed a request with this count."""
        self._has_given_up |= retries == self._most_seen

    def seconds(self, retries: int | None, retry_after: float) -> float:
        """The wait after a request with this count, whose provider asked for a pause of `retry_after`."""
        asked = min(retry_after, _LONGEST_ASKED_SECONDS)
        if retries is None:
            return asked + UNCOUNTED_SECONDS
        if self._has_given_up and retries == self._most_seen:
            return 0.0
        return max(asked, min(_FIRST_SECONDS * 2.0**retries, _LONGEST_BACKOFF_SECONDS)) + _MARGIN_SECONDS
