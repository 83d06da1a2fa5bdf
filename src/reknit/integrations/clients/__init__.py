"""The model providers' own clients."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget


def _client(name: str, tested: tuple[str, ...], *others: PatchTarget) -> Patch:
    requests = PatchTarget(f"{name}._base_client", "clients.requests", name, tested)
    lost = f"calls that {name} makes are not guarded, and count in no budget"
    return Patch(name, (requests, *others), when_off=lost)


PATCHES: Final = (
    _client(
        "openai",
        ("2.54", "3"),  # CrewAI needs the older one
        PatchTarget("openai.resources.realtime.realtime", "clients.sockets"),
        PatchTarget("openai.resources.responses.responses", "clients.sockets"),
    ),
    _client("anthropic", ("2",)),
    _client("groq", ("1",)),
)
CLIENTS: Final = {patch.name: patch for patch in PATCHES}
