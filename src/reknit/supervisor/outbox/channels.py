"""Sends a message through Apprise, within what its service allows."""

from functools import lru_cache
from typing import Any, Final
from urllib.parse import parse_qs, urlencode

from reknit.store.incidents import Message

_NOTIFY_TYPES: Final = {"critical": "failure", "warning": "warning", "info": "info"}
_CUT: Final = " [...] "

# Services that wake someone for whatever opens an alert. By scheme: the option that names the alert, so that later
# messages join it, and the action that opens one. Without such an option a service is sent only pages.
_PAGING: Final[dict[str, tuple[str | None, str]]] = {
    **dict.fromkeys(
        ("firehydrant", "goalert", "goalerts", "ilert", "incidentio", "opsimate", "opsimates", "pagerduty"),
        ("dedup", "trigger"),
    ),
    **dict.fromkeys(("signl4", "squadcast", "teampager"), ("dedup", "trigger")),
    "pagertree": ("dedup", "create"),
    **dict.fromkeys(("splunk", "victorops"), ("entity_id", "map")),
    **dict.fromkeys(("opsgenie", "jira"), ("alias", "map")),
    **dict.fromkeys(("betterstack", "spike", "xmatters"), (None, "")),
}


def notify(urls: str, message: Message) -> str | None:
    """Send a page, a notice or a resolve to an address, or to a list of them. Gives the reason if it did not arrive."""
    from apprise.utils.parse import parse_urls  # late: slow to import, and most supervisors never need it

    listed = parse_urls(urls)  # type: ignore[no-untyped-call]
    understood = [url for url in listed if len(_sender(url))]
    problems = [_notify(url, message) for url in understood or [urls]]
    return next(filter(None, problems), None)


def _notify(url: str, message: Message) -> str | None:
    import apprise

    options = _options(url, message)
    if options is None:
        return None
    sender = _sender(url + ("&" if "?" in url else "?") + urlencode(options) if options else url)
    if not len(sender):
        return "Apprise does not understand this channel's address"
    body = message.body
    title = f"[{message.kind}] {body['title']}"
    sent = sender.notify(
        title=title,
        body=_shortened(body["text"], title, sender[0]) if options.get("overflow") == "truncate" else body["text"],
        body_format=apprise.NotifyFormat.TEXT,
        notify_type=apprise.NotifyType("success" if message.kind == "resolve" else _NOTIFY_TYPES[body["severity"]]),
    )
    return None if sent else "the service did not accept it"


def _options(url: str, message: Message) -> dict[str, str] | None:
    """What to add to the address for this message; None if the service must not be sent it."""
    scheme = url.partition("://")[0].lower()
    given = parse_qs(url.partition("?")[2])  # to Apprise, a # names a channel and begins no fragment
    options = {}
    if "overflow" not in given:  # Apprise cuts nothing by default, and a service refuses too much
        options["overflow"] = "truncate" if scheme in _PAGING else "split"
    if scheme not in _PAGING:
        return options
    key, opening = _PAGING[scheme]
    if key is None:
        return options if message.kind == "page" else None
    if message.kind == "notice" and not message.body.get("paged"):
        return None
    options[key] = f"reknit-{message.body['about']}"
    options["action"] = "map" if message.kind == "resolve" else opening
    return options


def _shortened(text: str, title: str, service: Any) -> str:
    """The text without its middle, if it is too long. Its end says why a person is needed, and where to look."""
    title_size = 0 if service.title_maxlen > 0 else len(f"{title}\r\n")  # without a field of its own, it is a line
    room = service.body_maxlen - title_size
    if len(text) <= room:
        return text
    half = max(1, (room - len(_CUT)) // 2)
    return text[:half] + _CUT + text[-half:]


@lru_cache(maxsize=1024)
def _sender(url: str) -> Any:
    """Kept, since Opsgenie and Jira can close an alert only through the object that opened it."""
    import apprise

    return apprise.Apprise(url)
