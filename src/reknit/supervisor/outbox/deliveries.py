"""The supervisor's calls to the outside: pages, and the cures that no guard applies."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Final, Literal, Protocol, runtime_checkable

import httpx2

from reknit.common.background import Backoff
from reknit.config.model import Channel
from reknit.cures import cure_named
from reknit.store.incidents import CureSpec, Message
from reknit.supervisor.outbox.channels import notify

RETRIES: Final = Backoff(1.0, 60.0)
MAX_ATTEMPTS: Final = 1700  # about a day
_TIMEOUT: Final = 10.0


class DeliveryError(Exception):
    """A message did not arrive. The text names no address, since an address can hold a secret."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CureCall:
    """What a `CureHandler` is given, to apply a cure or to undo it.

    Attributes:
        id: The lease's id. It is the same for every retry, and for the undo.
        incident: The incident's `id`, `service`, `environment`, `failure`, `target`, `state`, `summary`, `cure`
            and `verdict`.
        options: What the configuration gives as the `options` of `call_python`.

    Example:
        call = CureCall(id="test", incident={"service": "support"}, options={"replicas": 2})
        Restart().apply(call)
    """

    id: str  # the lease's; the same for every retry, and for the undo
    incident: Mapping[str, Any]
    options: Mapping[str, Any]


@runtime_checkable
class CureHandler(Protocol):
    """A cure of your own, which `call_python: {handler: "ops.cures:Restart"}` runs in the supervisor.

    The handler is an object with these two methods, or a class that is made with no arguments. Either method may
    be called more than once, and `undo` without `apply`. Raise to be called again later.

    Example:
        class Restart:
            def apply(self, call: CureCall) -> None:
                print("restarting", call.incident["service"], call.options)

            def undo(self, call: CureCall) -> None:
                print("done with", call.id)
    """

    def apply(self, call: CureCall) -> None:
        """Put the cure in force. Only runs that begin after this has returned count towards its verdict."""

    def undo(self, call: CureCall) -> None:
        """Take back the cure that has this `call.id`, if it was applied."""


class _Resources:
    """What the supervisor looks up for a cure that it applies itself."""

    def variable(self, name: str) -> str:
        return _variable(name)

    def handler(self, path: str) -> CureHandler:
        return _handler(path)


class _CureDelivery(_Resources):
    """One attempt to apply or undo such a cure."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self.id: str = message.body["about"]
        self.action: Literal["apply", "undo"] = "apply" if message.kind == "apply" else "undo"
        self.incident: Mapping[str, Any] = message.body["incident"]

    def post(self, url: str, payload: Mapping[str, Any], headers: Mapping[str, str]) -> None:
        _post(url, payload, self._message.id, headers)

    def call_handler(self, path: str, options: Mapping[str, Any]) -> None:
        handler = self.handler(path)
        method = handler.apply if self.action == "apply" else handler.undo
        try:
            method(CureCall(id=self.id, incident=self.incident, options=options))
        except Exception as error:
            raise DeliveryError(f"{path} raised {error!r}") from error


def check_ready(spec: CureSpec) -> None:
    """Raise now the DeliveryError that every delivery of this cure would."""
    spec.kind.check_ready(spec.params, _Resources())


def run_cure(message: Message) -> None:
    """Apply or undo a cure that acts outside the agent."""
    cure = cure_named(message.body["cure"])
    if cure.applied_by != "supervisor":  # a later release stored it; doing nothing must not pass for a delivery
        raise DeliveryError(f"this release cannot apply {cure.name}")
    cure.deliver(message.body["params"], _CureDelivery(message))


def send_page(channel: Channel, message: Message) -> None:
    """Send a page, notice or resolve to one channel. Raises DeliveryError."""
    url = channel.url or _variable(channel.url_env or "")
    body = message.body
    if url.startswith(("http://", "https://")) and not url.startswith("https://hooks.slack.com/"):
        payload = {key: body.get(key) for key in ("title", "text", "severity", "incident")}
        if "rollout" in body:
            payload["rollout"] = body["rollout"]
        _post(url, {"id": body["about"], "kind": message.kind, **payload}, message.id, {})
        return
    if problem := notify(url, message):
        raise DeliveryError(problem)


def _post(url: str, payload: Mapping[str, Any], key: str, headers: Mapping[str, str]) -> None:
    try:
        reply = httpx2.post(url, json=payload, headers={"Idempotency-Key": key, **headers}, timeout=_TIMEOUT)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise DeliveryError(type(error).__name__) from error
    if not reply.is_success:
        raise DeliveryError(f"the webhook answered {reply.status_code}")


def _variable(name: str) -> str:
    if value := os.environ.get(name, "").strip():
        return value
    raise DeliveryError(f"the variable {name} is not set in the supervisor's environment")


def _handler(path: str) -> CureHandler:
    try:
        found = resolve_name(path)
        handler = found() if isinstance(found, type) else found
    except Exception as error:
        raise DeliveryError(f"{path} cannot be loaded: {error!r}") from error
    if not isinstance(handler, CureHandler):
        raise DeliveryError(f"{path} needs the methods apply(call) and undo(call)")
    return handler
