"""The streamed responses and background tasks of web frameworks."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "streaming",
    (
        PatchTarget("starlette.responses", "streaming.patches"),
        PatchTarget("starlette.background", "streaming.patches"),
        PatchTarget("sse_starlette.sse", "streaming.patches"),
        PatchTarget("werkzeug.wrappers.response", "streaming.patches"),
        PatchTarget("django.http.response", "streaming.patches"),
    ),
    when_off="a run's budget and plan miss the calls of a streamed response or a background task that it returns",
)
PATCHES: Final = (PATCH,)
