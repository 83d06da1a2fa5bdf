"""google-genai's live sessions pass by the guard, which notes an unseen call when one is opened."""

from types import ModuleType

from reknit.integrations.clients.sockets import reported


def patch(module: ModuleType) -> None:
    """Patch `google.genai.live`."""
    module.AsyncLive.connect = reported(module.AsyncLive.connect, "google-genai")
