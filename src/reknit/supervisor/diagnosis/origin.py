"""Whether a fault is yours or theirs: the second sentence of a diagnosis."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from reknit.common.figures import counted, percent
from reknit.common.time import format_duration
from reknit.explain.contrast import Contrast, Separator
from reknit.explain.splits import FEWEST
from reknit.presentation.change_wording import THINGS, describe_together
from reknit.protocol import names, signs
from reknit.store.changes import Change, ChangeKind
from reknit.store.diagnoses import Diagnosis, Origin
from reknit.supervisor.changes.versions import attribute_of
from reknit.supervisor.detection.profile import CallFailure

LATELY: Final = 3600.0  # seconds before a fault in which a change is worth telling
_TOGETHER: Final = 2.0
_UNREACHABLE: Final = ("Timeout", "Connect", "Unavailable", "ReadError", "ProtocolError", "empty_stream", "in_response")


class Peers(NamedTuple):
    """How many other services call the same model or tool, and how that goes."""

    failing: tuple[str, ...] = ()  # the `symptom` of each
    well: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Circumstances:
    """What is known around a fault."""

    target_kind: str
    target: str
    onset: float
    changes: Sequence[Change]  # oldest first
    lately: Sequence[Change]  # those since shortly before the onset
    suspect: Change | None  # the one that the runs point to, or else the latest that they do not rule out
    unfamiliar: ChangeKind | None  # a thing that is new in the bad runs, though it is on no timeline
    idle: float  # the seconds without any run just before the onset, if they were unusually many
    watched: Collection[ChangeKind]  # the kinds that would have been seen before the onset
    has_controls: bool  # runs without the likeliest cause have gone on beside those with it, and been well
    failures: Sequence[CallFailure]
    is_targets_doing: bool  # the target is slow, filters or finds nothing, with no sign that it was asked for more
    peers: Peers


def symptom(failures: Sequence[CallFailure]) -> str:
    """The commonest kind of failure, by which two services' faults are the same. It is empty if no call failed."""
    kinds = (_way(one) or one.answer or str(one.status or one.returned_type or one.error_type) for one in failures)
    return next((kind for kind, _ in Counter(kinds).most_common(1)), "")


def change_behind(separator: Separator, changes: Sequence[Change]) -> Change | None:
    """The change that brought a separator's value, if one did."""
    wanted = (separator.attribute, separator.value)
    return next((one for one in reversed(changes) if (attribute_of(one), one.after) == wanted), None)


def with_origin(what: str, found: Contrast, known: Circumstances) -> Diagnosis:
    """A diagnosis, from what fails and what the contrast found."""
    if not found.separators:
        why, origin = _without_cause(found, known)
        return Diagnosis(what=what, why=why, origin=origin)
    alike = [one for one in found.separators if one.is_alike]
    changed = [(one, change) for one in alike if (change := change_behind(one, known.changes))]
    changed.sort(key=lambda pair: pair[1].kind == "release")  # what a release changed says more than its number
    confidence = min(1 - alike[0].chance, 0.99)
    if changed:
        best, change = changed[0]
        began = _began(known.onset, [change for _, change in changed])
        kinds = {one.kind for _, one in changed}
        is_models = known.target_kind == "model" and not kinds.isdisjoint(("model", "answering_model"))
        if not (is_models or known.has_controls) and (doubt := _sign_of_outage(known) or _after_idling(known)):
            return Diagnosis(what=what, why=f"{began}, but {doubt}.")
        why = f"{began}, and {_affected(best, 'runs with that change', confidence)}."
        origin = "yours" if "answering_model" not in kinds else "theirs" if len(kinds) == 1 else "unknown"
        return Diagnosis(what=what, why=why, origin=origin, cause=best.condition, change=change, confidence=confidence)
    best = alike[0]
    runs = f"runs with {' and '.join(one.condition for one in alike[:2])}"
    if known.idle and not known.has_controls:
        return Diagnosis(what=what, why=f"It began in {runs}, but {_after_idling(known)}.")
    clause = _affected(best, runs, confidence)
    is_yours = best.attribute.startswith((names.VERSION, names.PROMPT_PREFIX, names.KNOB_PREFIX))
    why = f"{clause[0].upper()}{clause[1:]}."
    origin = "yours" if is_yours else "unknown"
    return Diagnosis(what=what, why=why, origin=origin, cause=best.condition, confidence=confidence)


def _sign_of_outage(known: Circumstances) -> str:
    """A clause on why a change that only coincides with a fault may be innocent, if there is a reason."""
    if _failing_alike(known) and _commonest_way(known) == "outage":
        return f"{_seen_by_peers(known)}, so check both"
    server_errors = sum(failure.status >= 500 for failure in known.failures)
    is_providers = known.target_kind == "model" and 2 * server_errors > len(known.failures)
    return "such errors are usually the provider's own, so check both" if is_providers else ""


def _after_idling(known: Circumstances) -> str:
    """A clause on a time without runs, in which a fault may have begun unseen."""
    if not known.idle:
        return ""
    return f"no run had come for {format_duration(known.idle)}, so anything that changed in that time may be the cause"


def _began(onset: float, changes: Sequence[Change]) -> str:
    wait = onset - changes[0].at
    return f"It began {f'{format_duration(wait)} after' if wait >= 1 else 'when'} {describe_together(changes)}"


def _affected(one: Separator, runs: str, confidence: float) -> str:
    bad_without = one.bad_without or 0
    others = f"{bad_without} of {bad_without + (one.good_without or 0)} others"
    counts = f"{one.bad} of {one.bad + one.good}, against {others} (confidence {percent(confidence)})"
    return f"{'mostly' if bad_without else 'only'} {runs} are affected: {counts}"


def _without_cause(found: Contrast, known: Circumstances) -> tuple[str, Origin]:
    if known.suspect:
        began = _began(known.onset, _along_with(known.suspect, known.changes))
        if found.good < FEWEST:
            return f"{began}, but there are too few good runs to compare with.", "unknown"
        doubt = _sign_of_outage(known) or "too few runs show yet whether that is the cause"
        return f"{began}, but {doubt}.", "unknown"
    if known.unfamiliar:
        thing = THINGS[known.unfamiliar]
        return f"The bad runs differ from the earlier ones in {thing}, so check whether that has changed.", "unknown"
    pointer, origin = _pointer(known)
    if known.lately:
        last = describe_together(_along_with(known.lately[-1], known.lately))
        wait = known.onset - known.lately[-1].at
        when = (
            f"{format_duration(abs(wait))} {'earlier' if wait > 0 else 'later'}" if abs(wait) >= 1 else "at that time"
        )
        own_side = f"The bad runs do not line up with the last change ({last}, {when})"
    elif not known.watched:
        own_side = "Reknit has no comparable earlier runs that could show a change on your side"
    elif "release" in known.watched and "settings" in known.watched:
        own_side = "Nothing changed on your side"
    elif "settings" in known.watched:
        own_side = "No prompt, tool or model changed on your side"
    else:
        own_side = f"No {'release or model' if 'release' in known.watched else 'model'} changed on your side"
    return f"{own_side}{pointer or _blind_spot(known)}.", origin


def _along_with(change: Change, changes: Sequence[Change]) -> list[Change]:
    return [one for one in changes if abs(one.at - change.at) <= _TOGETHER]


def _pointer(known: Circumstances) -> tuple[str, Origin]:
    """Where to look when no change or attribute explains the fault, as a clause."""
    is_model = known.target_kind == "model"
    way = _commonest_way(known)
    is_server = known.target.startswith(signs.MCP_PREFIX)
    if way == "cap":
        return ", so raise the cap, or find what makes answers or reasoning longer", "unknown"
    if way == "credentials":
        return ", so check whether its key has expired or lost a permission", "yours"
    if way == "quota":
        return ", so check the account's rate limit, quota and billing", "unknown"
    if _failing_alike(known):  # only now, since services may share a key or an account
        is_theirs = is_model or way == "outage" or known.is_targets_doing  # and a tool's code
        return f", and {_seen_by_peers(known)}", "theirs" if is_theirs else "unknown"
    if way == "missing" and is_model:
        return ", so check whether the provider has retired the model", "theirs"
    if way != "outage" and not known.is_targets_doing:
        return "", "unknown"
    if known.peers.well and (is_model or is_server):  # tools of one name may have nothing in common
        peers = counted(known.peers.well, "other service")
        return f", but {known.target} is well for {peers}, so check this one's network, region and account", "unknown"
    if is_model:
        return ", so look to the provider", "theirs"
    if is_server:
        return ", so check that the server is up and can be reached", "theirs"
    return f", so look to the service behind {known.target}", "theirs"


def _failing_alike(known: Circumstances) -> int:
    own = symptom(known.failures)
    return sum(other == own or not (own and other) for other in known.peers.failing)


def _seen_by_peers(known: Circumstances) -> str:
    source = "this provider" if known.target_kind == "model" else "a tool of that name"
    if known.target.startswith(signs.MCP_PREFIX):
        source = "this server"
    services = _failing_alike(known)
    verb = "sees" if services == 1 else "see"
    return f"{counted(services, 'other service')} {verb} the same from {source}"


def _commonest_way(known: Circumstances) -> str:
    return next((way for way, _ in Counter(map(_way, known.failures)).most_common(1)), "")


def _way(failure: CallFailure) -> str:
    if failure.answer == signs.CUT_OFF and failure.finish == signs.LENGTH:
        return "cap"
    if failure.status in (401, 403):
        return "credentials"
    if failure.status in (402, 429):
        return "quota"
    if failure.status == 404:
        return "missing"
    types = failure.error_type + failure.returned_type
    is_outage = failure.status >= 500 or failure.status == 408 or any(word in types for word in _UNREACHABLE)
    return "outage" if is_outage or failure.target.startswith(signs.MCP_PREFIX) else ""


def _blind_spot(known: Circumstances) -> str:
    if known.watched and "release" not in known.watched:
        return ", so look at the code and its inputs; set service.version to have releases checked too"
    if known.target_kind == "tool":
        return f", so look at what {known.target} is given and at what it calls"
    return ", so look at what users send and at what the tools return"
