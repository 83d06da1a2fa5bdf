"""Finding runs in SigNoz, with a bound on how many one request looks through."""

from typing import Final

from reknit.evidence.search import RunPage, RunQuery, search_among
from reknit.evidence.signoz.filters import both, compiled, of_service
from reknit.evidence.signoz.source import SigNozEvidence
from reknit.measures.predicates import Not, Predicate, Test, all_of
from reknit.protocol import names

REACH: Final = 200  # runs that one request looks through

_OWN_SPAN: Final = Test(names.KIND, "=", names.RUN)
_STOPPED: Final = Test(names.RUN_STOPPED, "exists")
_ENDINGS: Final[dict[str | None, Predicate]] = {
    "failed": all_of(_OWN_SPAN, Test("@error", "=", True), Not(_STOPPED)),
    "stopped": all_of(_OWN_SPAN, _STOPPED),
}


def search_signoz(evidence: SigNozEvidence, wanted: RunQuery) -> RunPage:
    """Search the runs: at any age for a whole id, a whole session or a bad ending, and else among the next `REACH`."""
    ending = _ENDINGS.get(wanted.status)
    among = both(not wanted.service or of_service(wanted.service), ending is None or compiled(ending))
    latest = []
    if wanted.text:
        session = compiled(Test(names.SESSION, "=", wanted.text))
        latest = evidence.runs_with(both(among, session), limit=REACH, until=wanted.before)
    latest = latest or evidence.runs_with(among, limit=REACH, until=wanted.before)
    found = search_among(latest, wanted, complete=len(latest) < REACH)
    if wanted.text and not found.runs and (older := evidence.run(wanted.text.lower())):
        return search_among([older.run], wanted, complete=True)
    return found
