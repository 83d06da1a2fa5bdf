"""The application's own OpenTelemetry spans."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "opentelemetry",
    (PatchTarget("opentelemetry.sdk.trace", "opentelemetry.patches"),),
    when_off="the application's own spans do not name their run, and a backend that gets both may see two runs",
)
PATCHES: Final = (PATCH,)
