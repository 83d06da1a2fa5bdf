"""The supervisor's calls to the outside: pages, and the cures that no guard applies."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Final, Protocol, runtime_checkable

import httpx2

from reknit.config.model import Channel
from reknit.store.incidents import Message

MAX_ATTEMPTS: Final = 1500  # about a day
_TIMEOUT: Final = 10.0
_NOTIFY_TYPES: Final = {"critical": "failure", "warning": "warning", "info": "info"}


class DeliveryError(Exception):
    """Its text names no address, since an address can hold a secret."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CureCall:
    id: str  # the lease's; the same for every retry, and for the undo
    incident: Mapping[str, Any]
    options: Mapping[str, Any]


@runtime_checkable
class CureHandler(Protocol):
    """A cure of your own. Either method may be called more than once, and undo without apply. Raise to be retried."""

    def apply(self, call: CureCall) -> None: ...

    def undo(self, call: CureCall) -> None: ...


def pause_after(attempts: int) -> float:
    return min(60.0, 2.0 ** min(attempts, 6))


def check_callable(cure: str, params: Mapping[str, Any]) -> None:
    """Raise now what every delivery would."""
    if cure == "call_webhook":
        _variable(params["token_env"])
    elif cure == "call_python":
        _handler(params["handler"])


def run_cure(message: Message) -> None:
    body = message.body
    params = message.body["params"]
    if body["cure"] == "call_python":
        handler = _handler(params["handler"])
        call = CureCall(id=body["about"], incident=body["incident"], options=params["options"])
        try:
            (handler.apply if message.kind == "apply" else handler.undo)(call)
        except Exception as error:
            raise DeliveryError(f"{params['handler']} raised {error!r}") from error
        return
    url = (message.kind == "undo" and params["undo_url"]) or params["url"]
    payload = {"id": body["about"], "action": message.kind, "incident": body["incident"]}
    _post(url, payload, message.id, {"Authorization": f"Bearer {_variable(params['token_env'])}"})


def send_page(channel: Channel, message: Message) -> None:
    url = channel.url or _variable(channel.url_env or "")
    body = message.body
    if url.startswith(("http://", "https://")) and not url.startswith("https://hooks.slack.com/"):
        payload = {key: body.get(key) for key in ("title", "text", "severity", "incident")}
        _post(url, {"id": body["about"], "kind": message.kind, **payload}, message.id, {})
        return
    import apprise  # late: slow to import, and most supervisors never need it

    if url.startswith("pagerduty://"):
        if message.kind == "notice" and not body.get("paged"):
            return  # anything sent there wakes someone
        action = "resolve" if message.kind == "resolve" else "trigger"
        url += f"{'&' if '?' in url else '?'}action={action}&dedup=reknit-{body['about']}"
    sender = apprise.Apprise()
    if not sender.add(url):
        raise DeliveryError("Apprise does not understand this channel's address")
    sent = sender.notify(
        title=f"[{message.kind}] {body['title']}",
        body=body["text"],
        body_format=apprise.NotifyFormat.TEXT,
        notify_type=apprise.NotifyType("success" if message.kind == "resolve" else _NOTIFY_TYPES[body["severity"]]),
    )
    if not sent:
        raise DeliveryError("the service did not accept it")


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
