"""Google's `google-genai` client, on the Gemini API and on Vertex AI."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "google-genai",
    (
        PatchTarget("google.genai._api_client", "google_genai.requests", "google-genai", ("3",)),
        PatchTarget("google.genai", "google_genai.functions"),
        PatchTarget("google.genai.live", "google_genai.sockets"),
    ),
    when_off="calls that google-genai makes are not guarded, nor are the functions that it calls by itself",
)
PATCHES: Final = (PATCH,)
