"""The guard's loop rule, applied to runs that no guard watched."""

from collections.abc import Sequence
from typing import Final

from reknit.explain.calls import arguments_of, result_of
from reknit.guard.limits.loops import CallFingerprint, Failure, Loops, failure, identify
from reknit.protocol import names
from reknit.protocol.records import Span

FINGERPRINT: Final = "reknit.replay.fingerprint"  # on a tool call, while its run is put together

Fingerprint = Sequence[int]  # the call's three hashes, and its result's


def fingerprint(call: Span) -> Fingerprint | None:
    """What the rule compares of a tool call; None if its arguments or its result were not recorded."""
    arguments = arguments_of(call)
    result = None if arguments is None else result_of(call)
    if arguments is None or result is None:
        return None
    digest = failure(result).digest if call.error else hash(str(result))
    return (*identify(str(call.attributes.get(names.TOOL)), arguments), digest)


def follow(loops: Loops, call: Span, recorded: Fingerprint | None) -> None:
    """Show a run's next tool call to the rule. One that was not recorded is never taken for a repeat."""
    *hashes, digest = recorded or (hash(call.span_id),) * 4
    identity = CallFingerprint(*hashes)
    if not loops.before(identity):
        loops.after(identity, Failure(digest) if call.error else digest)
