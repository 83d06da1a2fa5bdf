"""The model providers' own clients, and the HTTP libraries under all the others."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

_HTTP_LIBRARIES: Final = ("httpx", "httpx2", "urllib3.connectionpool", "http.client", "aiohttp.client")


def _client(name: str, tested: tuple[str, ...], *others: PatchTarget) -> Patch:
    requests = PatchTarget(f"{name}._base_client", "clients.requests", name, tested)
    lost = f"calls that {name} makes are not guarded, and their cost is unknown"
    return Patch(name, (requests, *others), when_off=lost)


PATCHES: Final = (
    _client(
        "openai",
        ("1.109", "2.54", "3"),  # some frameworks need the older ones
        PatchTarget("openai.resources.realtime.realtime", "clients.sockets"),
        PatchTarget("openai.resources.responses.responses", "clients.sockets"),
    ),
    _client("anthropic", ("2",)),
    _client("groq", ("1",)),
    Patch(
        "http",
        (
            *(PatchTarget(module, "clients.http") for module in _HTTP_LIBRARIES),
            *(PatchTarget(module, "clients.grpc_calls") for module in ("grpc._channel", "grpc.aio._channel")),
        ),
        when_off="model calls that the guard cannot count go unnoticed, and count in no budget",
    ),
)
CLIENTS: Final = {patch.name: patch for patch in PATCHES}
