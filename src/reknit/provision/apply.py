"""Brings SigNoz into line with the configuration, touching only what carries this supervisor's mark."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Final, Literal

import msgspec

from reknit.config.model import Config
from reknit.config.signoz import SigNoz, SigNozSetupError
from reknit.evidence.signoz.client import Client
from reknit.evidence.signoz.queries import Json
from reknit.measures.own_telemetry import OWNER_LABEL
from reknit.provision.dashboards import dashboards
from reknit.provision.rules import NAME_LABEL, WEBHOOK_PATH, rules

Kind = Literal["channel", "rule", "dashboard"]
Action = Literal["create", "update", "delete", "keep", "conflict"]

KINDS: Final[tuple[Kind, ...]] = ("channel", "rule", "dashboard")
_PATHS: Final[dict[Kind, str]] = {
    "channel": "/api/v1/channels",
    "rule": "/api/v2/rules",
    "dashboard": "/api/v2/dashboards",
}
_METHODS: Final[dict[Action, str]] = {"create": "POST", "update": "PUT", "delete": "DELETE"}
_PAGE: Final = 100


@dataclass(frozen=True, slots=True)
class ResourceChange:
    """What must be done to one channel, rule or dashboard.

    A conflict is something of the same name that Reknit did not make. It is left as it is.
    """

    kind: Kind
    name: str
    action: Action
    id: str | None = None
    body: Json | None = field(default=None, repr=False)  # a channel's holds the webhook token


@dataclass(frozen=True, slots=True)
class _Found:
    id: str
    name: str
    ours: bool
    body: Json


def plan(client: Client, config: Config, channel: Json | None, kinds: Collection[Kind] = KINDS) -> list[ResourceChange]:
    """The changes that SigNoz needs. It only reads. Without `channel`, the one that is there stays as it is."""
    settings = config.signoz or SigNoz()
    changes: list[ResourceChange] = []
    with client.reading():
        if {"channel", "rule"} & set(kinds):
            channels = list(_channels(client))
            _check_channels(channels, settings, creating=channel is not None and "channel" in kinds)
            if channel and "channel" in kinds:
                changes += _compare(
                    "channel", {settings.name: channel}, [c for c in channels if c.name == settings.name]
                )
        if "rule" in kinds:
            wanted = {rule["alert"]: rule for rule in rules(config, settings, settings.name)}
            changes += _compare("rule", wanted, list(_rules(client, settings.name)))
        if "dashboard" in kinds:
            wanted = {one["name"]: one for one in dashboards(config, settings, settings.name)}
            changes += _compare("dashboard", wanted, list(_dashboards(client, settings.name, wanted)))
    return changes


def make(client: Client, change: ResourceChange) -> None:
    """Make one change in SigNoz."""
    if method := _METHODS.get(change.action):
        client.call(method, _PATHS[change.kind] + (f"/{change.id}" if change.id else ""), change.body)


def _check_channels(channels: list[_Found], settings: SigNoz, *, creating: bool) -> None:
    ours = {one.name: one.ours for one in channels}
    if missing := [name for name in settings.people if name not in ours]:
        there = ", ".join(sorted(ours)) or "none"
        raise SigNozSetupError(f"signoz.people: SigNoz has no channel {missing[0]!r}. Its channels are: {there}.")
    if ours.get(settings.name) is False:
        raise SigNozSetupError(
            f"SigNoz has a channel {settings.name!r} that this command did not make. Choose another signoz.name."
        )
    if settings.name not in ours and not creating:
        raise SigNozSetupError(
            "The rules need a channel. Say where SigNoz reaches Reknit, with --supervisor-url or signoz.supervisor_url."
        )


def _compare(kind: Kind, wanted: dict[str, Json], found: list[_Found]) -> Iterator[ResourceChange]:
    ours = {one.name: one for one in reversed(found) if one.ours}
    others = {one.name for one in found if not one.ours}
    for name, body in wanted.items():
        if there := ours.get(name):
            yield ResourceChange(kind, name, "keep" if _holds(there.body, body) else "update", there.id, body)
        else:
            yield ResourceChange(kind, name, "conflict" if name in others else "create", body=body)
    for one in found:
        if one.ours and (one.name not in wanted or one is not ours[one.name]):
            yield ResourceChange(kind, one.name, "delete", one.id)


def _holds(there: Any, wanted: Any) -> bool:
    """SigNoz adds its defaults to what it stores, so only what was sent is compared."""
    if isinstance(wanted, dict):
        return isinstance(there, dict) and all(_holds(there.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return len(there or ()) == len(wanted) and all(map(_holds, there or (), wanted))
    return bool(there == wanted)


def _channels(client: Client) -> Iterator[_Found]:
    for one in client.call("GET", _PATHS["channel"]) or ():
        body = msgspec.json.decode(one["data"])
        yield _Found(one["id"], one["name"], _only_our_hook(body), body)


def _only_our_hook(channel: Json) -> bool:
    """A channel can carry no mark, so it is known by its shape."""
    receivers = [receiver for key, some in channel.items() if key.endswith("_configs") for receiver in some or ()]
    bearer = {"webhook_configs": [{"http_config": {"authorization": {"type": "Bearer"}}}]}
    return len(receivers) == 1 and _holds(channel, bearer) and (receivers[0].get("url") or "").endswith(WEBHOOK_PATH)


def _rules(client: Client, owner: str) -> Iterator[_Found]:
    for one in client.call("GET", _PATHS["rule"]) or ():
        marked = _holds(one.get("labels"), {OWNER_LABEL: owner, NAME_LABEL: one["alert"]})
        yield _Found(one["id"], one["alert"], marked and one["alert"].startswith(f"{owner}-"), one)


def _dashboards(client: Client, owner: str, names: Collection[str]) -> Iterator[_Found]:
    listed: list[Json] = []
    while True:
        page = client.call("GET", _PATHS["dashboard"], sort="created_at", order="asc", limit=_PAGE, offset=len(listed))
        listed += page["dashboards"] or ()
        if not page["dashboards"] or len(listed) >= page["total"]:
            break
    for one in listed:
        tagged = any((tag["key"], tag["value"]) == (OWNER_LABEL, owner) for tag in one["tags"] or ())
        ours = tagged and one["name"] in names
        body = client.call("GET", f"{_PATHS['dashboard']}/{one['id']}") if ours else one
        yield _Found(one["id"], one["name"], ours, body)
