"""Whether a call that was sent to another model was answered by it."""

import re
from functools import lru_cache
from typing import Final

from reknit.protocol import signs

_MOST_MODELS: Final = 1000
_HOST_PREFIX: Final = re.compile(r"^([a-z-]+\.)+")  # as in Bedrock's us.anthropic.claude-...
_RELEASE: Final = re.compile(r"([-@](\d{4}-\d\d-\d\d|\d{8}|\d{4}|\d{3}|latest))?(-v\d+:\d+|:latest)?$")


class AnsweringModels:
    """The name under which each model answers. A deployment's or an alias's is not the one that it is asked by."""

    def __init__(self) -> None:
        self._usual: dict[str, str] = {}

    def sign(self, asked: str, sent: str, answered: str) -> str | None:
        """FOLLOWED or IGNORED; None if the call was not switched, or the names do not tell."""
        if sent == asked:
            if len(self._usual) < _MOST_MODELS:
                self._usual[asked] = answered
            return None
        usual = self._usual.get(asked)
        if answered == sent:
            return signs.FOLLOWED
        if _family(answered) == _family(sent) != _family(asked):
            return signs.FOLLOWED
        if answered in (asked, usual):
            return signs.IGNORED
        if _family(answered) == _family(asked) != _family(sent):
            return signs.IGNORED
        return None if usual is None else signs.FOLLOWED


@lru_cache(maxsize=_MOST_MODELS)
def is_same_model(one: str, other: str) -> bool:
    """Whether two names are one model's, as different providers write it."""
    return _HOST_PREFIX.sub("", _family(one)) == _HOST_PREFIX.sub("", _family(other))


def _family(model: str) -> str:
    """A model's name without its provider and its date."""
    return _RELEASE.sub("", model.rpartition("/")[2].lower(), count=1)
