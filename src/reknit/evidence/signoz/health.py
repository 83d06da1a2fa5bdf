"""Whether SigNoz can be trusted as evidence: its key, its version, and whether it shows every run."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from reknit.evidence.protocol import Visible
from reknit.evidence.signoz.client import Client, SigNozError
from reknit.evidence.signoz.source import SigNozEvidence
from reknit.protocol.records import Scope

OLDEST: Final = (0, 135)
NEWEST_TESTED: Final = (0, 138)

_READER: Final = "signoz-viewer"
_WRITERS: Final = ("signoz-editor", "signoz-admin")
_SHORTEST = 60.0
_LONGEST = 600.0  # seconds of runs that are compared
_SETTLE: Final = 20.0  # besides the lag: the time for a run to leave its first span
_REPORT_EVERY: Final = 10.0  # how late a guard's count may be
_FEWEST_RUNS: Final = 50
_ENOUGH: Final = 0.9


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """What the API key can do in SigNoz, and what is wrong with it or with SigNoz's version."""

    url: str
    version: str | None = None
    account: str | None = None
    roles: tuple[str, ...] = ()
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_access(client: Client, public_url: str) -> Access:
    """Ask SigNoz for its version and the key's roles."""
    try:
        with client.reading():
            version = str(client.call("GET", "/api/v1/version")["version"])
            me = client.call("GET", "/api/v1/service_accounts/me")
            account = me["name"]
            roles = tuple(one["role"]["name"] for one in me["serviceAccountRoles"] or ())
    except SigNozError as error:
        return Access(url=public_url, problems=[str(error)])
    access = Access(url=public_url, version=version, account=account, roles=roles)
    found = re.match(r"v?(\d+)\.(\d+)", version)
    number = tuple(map(int, found.groups())) if found else None
    if number and number < OLDEST:
        access.problems.append(f"SigNoz is {version}, and Reknit needs v0.{OLDEST[1]} or later. Upgrade it.")
    elif not number or number > NEWEST_TESTED:
        access.warnings.append(f"SigNoz is {version}, and Reknit was tested against v0.{NEWEST_TESTED[1]}.")
    if not roles:
        access.problems.append(f"The SigNoz account {account} has no role. Give it {_READER}.")
    elif writes := [role for role in roles if role in _WRITERS]:
        access.warnings.append(f"The SigNoz key has the role {writes[0]}. The supervisor only reads: use {_READER}.")
    return access


class Sampling:
    """Compares the runs that guards say they began with those that SigNoz shows."""

    def __init__(self, evidence: SigNozEvidence) -> None:
        self._evidence = evidence
        self._totals: deque[tuple[float, Mapping[Scope, int]]] = deque()

    def note(self, totals: Mapping[Scope, int], now: float) -> None:
        """Record how many runs each service has begun so far."""
        self._totals.append((now, totals))
        while self._totals[0][0] < now - _LONGEST:
            self._totals.popleft()

    def check(self, now: float) -> list[Visible]:
        """For each service, how many of its recent runs SigNoz shows. Empty until enough time has passed."""
        settled = [one for one in self._totals if one[0] <= now - self._evidence.lag - _SETTLE]
        if not settled or settled[-1][0] - settled[0][0] < _SHORTEST:
            return []
        start, before = settled[0]
        end, after = settled[-1]
        # The runs that were reported in this time began in it or just before, so without loss none is missing.
        found = self._evidence.runs_begun(start - _REPORT_EVERY - 1, end)
        return [
            Visible(
                service=scope.service,
                environment=scope.environment,
                started=started,
                found=min(started, found.get(scope, 0)),
                skewed=started >= _FEWEST_RUNS and found.get(scope, 0) < _ENOUGH * started,
            )
            for scope, total in sorted(after.items())
            if (started := total - before.get(scope, 0)) > 0
        ]
