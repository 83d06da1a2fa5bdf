"""Notice the model calls that Google's and xAI's clients make over gRPC."""

import re
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, Final

from reknit.guard.active import active_guard
from reknit.guard.model_calls.unseen import note_unseen_call
from reknit.integrations.clients import CLIENTS

_MODEL_METHOD: Final = re.compile(
    rb"/google\.[\w.]+/((Stream)?GenerateContent|(Batch)?EmbedContents?)$|/xai_api\.\w+/(GetCompletion|Sample|Generate)"
)


def patch(module: ModuleType) -> None:
    """Watch the calls that send one request, on the blocking channels or on the asynchronous ones."""
    prefix = "" if ".aio." in module.__name__ else "_"
    for shape in ("UnaryUnary", "UnaryStream"):
        kind = getattr(module, f"{prefix}{shape}MultiCallable")
        for name in vars(kind).keys() & {"__call__", "with_call", "future"}:
            setattr(kind, name, _watched(getattr(kind, name)))


def _watched(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _MODEL_METHOD.match(getattr(self, "_method", b"")) and CLIENTS["http"].active():
            note_unseen_call(active_guard(), "calls to models over gRPC")
        return original(self, *args, **kwargs)

    return call
